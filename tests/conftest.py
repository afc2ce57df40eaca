from pathlib import Path

import pytest

OUTSIDE_TARS = Path(__file__).resolve().parents[2] / "shared" / "tars"


@pytest.fixture
def outside_tars():
    """Archives that other projects made. They lie beside the checkout, if at all."""
    if not OUTSIDE_TARS.is_dir():
        pytest.skip("the outside archives are not beside this checkout")
    return OUTSIDE_TARS
