"""The targets that an H200 is known to miss: by part, then by claim, with the cause that the page prints.

A miss that is listed here does not fail a run. Take it off once it is met, so that a later slip does.
"""

FEW_TILES = "So small a matrix has too few tiles for the multiprocessors."
SECOND_LAUNCH = "dbias takes a second launch, which so small a matrix cannot hide."
SHARED_SECTORS = "Two blocks write parts of one 32-byte sector, which by the timings L2 reads from memory first."
SOFTWARE_E2M1 = "Hopper converts to e2m1 in software, twice for each value, and that arithmetic bounds it."
EXPERTS_IN_TURN = "A tile that spans many small experts takes them in turn, and a short kernel cannot hide it."
OTHER_TIMER = "The others' times are from another timer; at 1 and 1024 rows to bf16, they are at or under our floor."
READS_SIZES = "Once an operation has seen several shapes, it reads their sizes on each call."
NEAR_THE_FLOOR = "On the large shapes, torch.compile is near the memory's limit too."
FITTED_RULE = "The rule's constants were fitted by eye."
NOT_MEASURED = "It had not been measured when it was set."
UNKNOWN = "The cause has not been established."

KNOWN_MISSES: dict[str, dict[str, str]] = {
    "cast_transpose.speed": {
        "square blocks at 256 x 256: 80% of the floor": FEW_TILES,
        "vector blocks at 256 x 256: 80% of the floor": FEW_TILES,
        "square blocks at 768 x 1024: 70% of the floor": FEW_TILES,
        "vector blocks at 768 x 1024: 70% of the floor": FEW_TILES,
        "square blocks at 768 x 1024: 80% of the floor": FEW_TILES,
        "vector blocks at 768 x 1024: 80% of the floor": FEW_TILES,
        "dbias + dgelu_tanh at 768 x 1024: 70% of the floor": SECOND_LAUNCH,
        "dbias + dgelu_tanh at 768 x 1024: 75% of the floor": SECOND_LAUNCH,
        "dbias + dgelu_tanh from 4096 x 4096: 90% of the floor": UNKNOWN,
        "plain from 4096 x 4096: 95% of the floor": UNKNOWN,
        "vector blocks from 4096 x 4096: 95% of the floor": UNKNOWN,
        "square blocks at 4099 x 7001: 70% of the floor": SHARED_SECTORS,
        "vector blocks at 4099 x 7001: 70% of the floor": SHARED_SECTORS,
    },
    "axis_reduce.small": {
        "the rows of 256 x 1024: 90% of the floor": UNKNOWN,
        "the columns of 256 x 1024: 90% of the floor": UNKNOWN,
    },
    "axis_reduce.suite": {
        "at least 1.1x torch.compile": NEAR_THE_FLOOR,
        "rows of 5 at 1.05x torch.compile": UNKNOWN,
    },
    "collective.heap": {
        "256 KiB a rank within 6.5 us, with x and out in the heap": NOT_MEASURED,
        "65536 KiB a rank within 350 us, with x and out in the heap": NOT_MEASURED,
    },
    "rows.libraries": {
        "1 x 4096 x 1 to bf16: no slower than the best other": OTHER_TIMER,
        "1024 x 4096 x 1 to bf16: no slower than the best other": OTHER_TIMER,
        "8192 x 7168 x 1 to bf16: no slower than the best other": OTHER_TIMER,
        "16 x 4096 x 8 to bf16: no slower than the best other": OTHER_TIMER,
        "1 x 4096 x 1 to FP8 blocks: no slower than the best other": OTHER_TIMER,
    },
    "rows.random": {
        "302 x 8320 x 4: no slower than torch.compile": "Its rows make three waves of one block to a multiprocessor.",
    },
    "recipes.casts.speed": {
        "NVFP4, given scale: 80% of the floor": SOFTWARE_E2M1,
        "NVFP4, given scale, swizzled: 80% of the floor": SOFTWARE_E2M1,
    },
    "recipes.experts.speed": {
        "given scale, uneven, by 16, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "given scale, uneven, by 1, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "given scale, uneven, by 1, from 128 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "current scale, uneven, by 16, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "current scale, uneven, by 1, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "row scale, even, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "row scale, uneven, by 16, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "row scale, uneven, by 1, at 32 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
        "row scale, uneven, by 1, from 128 MB: within 1.15x of one matrix": EXPERTS_IN_TURN,
    },
    "recipes.linear.speed": {
        "2048 x 4096 x 4096: eagerly, current scaling is faster than bf16": (
            "The host takes longer over three casts and three scaled GEMMs than the GPU does."
        ),
    },
    "epilogues.activations": {
        "bias and gelu at 1.5x torch.compile": NEAR_THE_FLOOR,
        "bias and silu at 1.5x torch.compile": NEAR_THE_FLOOR,
    },
    "calls.repeated": {
        "several shapes: no slower than torch.sum(out=)": READS_SIZES,
        "several shapes: allocating, within 1.2x of torch.sum": READS_SIZES,
    },
    "defaults.split_k": {"split_k: the default is within 5% of the best": FITTED_RULE},
    "defaults.epilogue": {"epilogue: the default is within 5% of the best": NOT_MEASURED},
    "defaults.attention_merge": {"attention_merge: the default is within 5% of the best": NOT_MEASURED},
    "defaults.axis_reduce": {"axis_reduce: the default is within 5% of the best": NOT_MEASURED},
    "defaults.cast_transpose": {"cast_transpose: the default is within 5% of the best": NOT_MEASURED},
    "defaults.collective": {"collective: the default is within 5% of the best": NOT_MEASURED},
}
