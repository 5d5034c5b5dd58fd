import pytest

from thinwire import ThinwireError
from thinwire.recipes.robot.opengl import headless_back_end


@pytest.fixture
def opengl():
    try:
        headless_back_end()
    except ThinwireError as error:
        pytest.skip(str(error))
