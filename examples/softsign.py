"""An activation of your own: opforge profile --plugin=examples/softsign.py --kernels=softsign_f32_f32_f16"""

import numpy as np

import opforge

opforge.register_activation("softsign", cuda="x / (1.0f + fabsf(x))", reference=lambda x: x / (1 + abs(x)))

if __name__ == "__main__":
    print(opforge.split_k_reduce(np.array([[1, -1], [2, 0]], np.float32), activation="softsign"))
