import pytest

import umbel
from umbel.extras import require


def test_missing_extra_is_named_with_its_command():
    with pytest.raises(umbel.InputError, match=r'needs absent; .* pip install "\.\[plots\]"'):
        require("plots", "json", "absent")
