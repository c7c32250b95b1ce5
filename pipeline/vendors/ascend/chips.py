"""The Ascend chip models, and which of them have a task log that can be read from the driver."""

from tasktap.schemas.errors import TasktapError

# Model names by `platform_version`, which the code calls the chip. 8 and 11 are variants of 7.
HWTS_CHIP_MODELS = {0: "310", 1: "910A", 4: "310P"}  # The older scheduler, whose log has another layout.
CHIP_MODELS = HWTS_CHIP_MODELS | {5: "910B", 7: "310B", 8: "310B", 11: "310B", 15: "chip 15", 16: "chip 16"}
# On these chips, a job's runtime enables the task log for its own pid, and only when it is profiled.
PARTIAL_LOG_CHIPS = (15, 16)
PARTIAL_LOG_DETAIL = "this chip logs only jobs that enable profiling; run jobs under `tasktap exec`"


def check_chip_support(device: int, chip: int) -> str:
    """Return the model name of `chip`. Raises TasktapError if its task log cannot be read live."""
    if chip in HWTS_CHIP_MODELS or chip not in CHIP_MODELS:
        model = HWTS_CHIP_MODELS.get(chip, f"chip {chip}")
        raise TasktapError(f"Ascend device {device} is a {model}, which tasktap cannot read live")
    return CHIP_MODELS[chip]
