#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
#include <atomic>
#define ATOMIC(type) std::atomic<type>
#define THREAD_LOCAL thread_local
#else
#include <stdatomic.h>
#define ATOMIC(type) _Atomic(type)
#define THREAD_LOCAL _Thread_local
#endif

struct target {
  const char* name;
  int arch;
};

struct kernel {
  const char* symbol;
  const void* cubin;
};

/* What every family's arguments begin with. */
struct common_arguments {
  int kind, pdl;
  const char* config;
};

/* An option's value: a number, a text, or neither. */
struct setting {
  double number;
  const char* text;
};

/* The last five are scalars, by what they are rounded to. */
enum role { ARRAY, OPTION, WHOLE, F16, BF16, F32, F64 };

/* As the family declares it. Its offsets are into the arguments, and 0 where it has no such field. */
struct operand {
  const char* name;
  size_t array_offset, number_offset, imaginary_offset, text_offset;
  int is_integer_field, is_complex, is_written, usual_type;
  enum role role;
  int64_t greatest_whole;
  struct setting fallback;
  double fallback_imaginary;
};

struct launch {
  int kernel, waits;
  unsigned cluster, geometry[7];
  uint64_t arguments[MOST_ARGUMENT_BYTES / 8];
};

/* A call as plans read it, by operand; and what its plan makes of it. */
struct call {
  const opforge_tensor* arrays[MOST_OPERANDS];
  int types[MOST_OPERANDS];
  int64_t alignments[MOST_OPERANDS], lows[MOST_OPERANDS], highs[MOST_OPERANDS];
  double numbers[MOST_OPERANDS], imaginary_parts[MOST_OPERANDS];
  const char* texts[MOST_OPERANDS];
  struct common_arguments common;
  void* scratch;

  int fits; /* Cleared by a value that outgrows its type. */
  int64_t scratch_bytes;
  unsigned char in_place[MOST_OPERANDS][MOST_OPERANDS];
  int launch_count;
  struct launch launches[MOST_LAUNCHES];
};

/* Gives 0 unless its guards pass. */
typedef int (*plan_function)(struct call*);

/* What a form asks of one operand. A type of 0 is an absent array. */
struct slot {
  int type, rank, has_number;
  struct setting setting;
};

struct form {
  int target;
  const char* config;
  const struct slot* slots;
  const plan_function* plans;
  int plan_count;
};

/* Names a field that is set though the operation has no use for it, or gives NULL. */
typedef const char* (*stray_finder)(const void* arguments);

struct opforge_operation {
  const char *name, *kind;
  int kind_tag;
  const struct operand* operands;
  int operand_count;
  const struct form* forms;
  int form_count, number;
  stray_finder stray_field;
};
