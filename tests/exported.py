"""An export, built and loaded. Its structs are read from its header, as a C compiler would read them."""

import ctypes
import re
import subprocess
from pathlib import Path

from opforge.generator import Tensor
from opforge.manifest import nvrtc

DRIVER = Path(__file__).parent / "plugins" / "driver.c"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-isystem", str(nvrtc.headers())]


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 8),
        ("strides", ctypes.c_int64 * 8),
        ("type", ctypes.c_int),
    )


class Seen(ctypes.Structure):
    _fields_ = (
        ("symbol", ctypes.c_char_p),
        ("geometry", ctypes.c_uint * 7),
        ("cluster", ctypes.c_uint),
        ("pdl", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("arguments", ctypes.c_ubyte * 1024),
    )


C_TYPES = {
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "double": ctypes.c_double,
    "const char*": ctypes.c_char_p,
    "opforge_tensor": CTensor,
}


class Library:
    def __init__(self, folder, *, has_real_driver=False):
        source, built = Path(folder, "opforge.c"), Path(folder, "opforge.so").resolve()
        subprocess.run(["cc", "-std=c11", *STRICT, "-fPIC", "-c", source, "-o", f"{built}.o"], check=True)
        driver = ["-l:libcuda.so.1"] if has_real_driver else [DRIVER, f"-I{nvrtc.headers()}", "-Wl,-Bsymbolic"]
        subprocess.run(["cc", "-shared", "-fPIC", f"{built}.o", *driver, "-o", built], check=True)
        self.c = ctypes.CDLL(str(built))
        self.c.opforge_get.restype = ctypes.c_void_p
        self.c.opforge_status_text.restype = ctypes.c_char_p
        self.c.opforge_scratch_bytes.restype = ctypes.c_size_t
        self.header = Path(folder, "opforge.h").read_text()
        self.types = re.findall(r"OPFORGE_(\w+)", self.header.split("enum opforge_type {")[1].split("}")[0])
        if not has_real_driver:
            self.set("argument_bytes", int(re.search(r"MOST_ARGUMENT_BYTES (\d+)", source.read_text())[1]))
        for kind, body in re.findall(r"struct opforge_(\w+)_arguments \{(.*?)\}", self.header, re.DOTALL):
            fields = [(name, C_TYPES[c_type]) for c_type, name in re.findall(r"^  (\S.*?) (\w+);", body, re.MULTILINE)]
            getattr(self.c, f"opforge_{kind}_defaults").restype = type(kind, (ctypes.Structure,), {"_fields_": fields})

    def set(self, name, value):
        """A variable of the stand-in driver."""
        ctypes.c_int.in_dll(self.c, name).value = value

    def arguments(self, op, call, addresses):
        made = getattr(self.c, f"opforge_{op.kind}_defaults")()
        kinds = dict(made._fields_)
        for name, value in call.items():
            if isinstance(value, Tensor):
                element = self.types.index(value.element.name.upper())
                array = CTensor(addresses[name], len(value.shape), value.shape, value.strides, element)
                setattr(made, name if kinds[name] is CTensor else f"{name}_array", array)
            elif isinstance(value, tuple) or (kinds.get(name) is ctypes.c_char_p and value is not None):
                text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
                setattr(made, name if kinds[name] is ctypes.c_char_p else f"{name}_text", text.encode())
            elif value is not None and kinds[name] is not CTensor:
                setattr(made, name, value.real)
                if value.imag:
                    setattr(made, f"{name}_imaginary", value.imag)
        return made

    def _handles(self, op, arguments):
        return ctypes.c_void_p(self.c.opforge_get(op.name.encode())), arguments and ctypes.byref(arguments)

    def _refusal(self, status):
        return self.c.opforge_status_text(status).decode() if status else None

    def can_implement(self, op, arguments):
        return self._refusal(self.c.opforge_can_implement(*self._handles(op, arguments)))

    def scratch_bytes(self, op, arguments):
        return self.c.opforge_scratch_bytes(*self._handles(op, arguments))

    def run(self, op, arguments, scratch=None, stream=None):
        """The text of its refusal, or None."""
        pointers = ctypes.c_void_p(scratch), ctypes.c_void_p(stream)
        return self._refusal(self.c.opforge_run(*self._handles(op, arguments), *pointers))

    def take_launches(self):
        count = ctypes.c_int.in_dll(self.c, "launch_count").value
        self.set("launch_count", 0)
        return (Seen * 16).in_dll(self.c, "launches")[:count]
