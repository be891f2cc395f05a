# Exports one operation, and builds a program that runs it with no Python.
#   cmake -S examples/from_c -B build/from_c -DPython_EXECUTABLE=.venv/bin/python
#   cmake --build build/from_c && build/from_c/from_c
cmake_minimum_required(VERSION 3.19)
project(from_c C CXX)

find_package(Python REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m opforge export --output=${CMAKE_BINARY_DIR}/kernels
          --kernels=combination_f32_f32_f32 --m=1:4096 --n=4096 --partitions=8
  COMMAND_ERROR_IS_FATAL ANY)

# With no CUDA toolkit, cuda.h comes from the package that opforge compiles with.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import cuda.pathfinder as p; print(p.find_nvidia_header_directory('cudart'))"
  OUTPUT_VARIABLE headers OUTPUT_STRIP_TRAILING_WHITESPACE)
list(APPEND CMAKE_INCLUDE_PATH ${headers})

add_subdirectory(${CMAKE_BINARY_DIR}/kernels ${CMAKE_BINARY_DIR}/kernels/build)
add_executable(from_c main.cpp)
target_link_libraries(from_c PRIVATE opforge)
