import json
from collections import OrderedDict

import pytest
from torch import nn

from support import toy

NAME = "<script>alert(1)<script>&" + "long_" * 30


@pytest.mark.parametrize("analysis", ["mpt_report", "check_shapes", "check_numerics", "mpt_compare", "bs_find"])
def test_every_result_shows_as_text_html_and_json(analysis):
    def model():
        return nn.Sequential(OrderedDict({NAME: nn.Linear(8, 250), "head": nn.Linear(250, 1)}))

    learn = toy(model=model, bars=True).to_mpt("bf16", keep_fp32=[NAME])
    learn.fit(1)
    result = getattr(learn, analysis)(**{"emulated": True} if analysis == "mpt_compare" else {})
    html, prose = result._repr_html_(), [line for line in str(result).splitlines() if NAME[:20] not in line]
    assert "<table" in html and "<script" not in html and "color:" not in html
    assert ("&lt;script&gt;" in html) == (analysis not in ("mpt_compare", "bs_find"))
    assert max(map(len, prose)) <= 80
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
