"""Peg-in-hole on MuJoCo. Importing this registers it with Gymnasium, and starts no simulator."""

from thinwire.recipes.extras import from_extra
from thinwire.recipes.robot.environment import PEG, PEG_CAMERA

for _name, _observation in ((PEG, "state"), (PEG_CAMERA, "camera")):
    from_extra("robot", "gymnasium").register(
        _name, f"{__name__}.peg:PegInHole", kwargs={"observation": _observation}
    )
