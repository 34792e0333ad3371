import pytest

import laplacer as lp
from laplacer.fidelity.steps import read_steps

ROWS = """gpu,model,batch,seq_len,vocab,dtype,fused_adamw,native_norm_gelu,attention,compiled,tokens_per_s
A100,gpt2,8,1024,50304,bf16,1,1,sdpa,1,8192
"""


@pytest.fixture
def read(tmp_path):
    def steps_in(text):
        (tmp_path / "gpt2_a100_ladder.csv").write_text(text)
        return read_steps(tmp_path)

    return steps_in


def test_spaces_capitals_and_blank_rows_change_nothing(read):
    (step,) = read(ROWS.replace(",", ", ").replace("sdpa", "SDPA").replace("batch", "Batch") + " \n,,\n")
    assert (step.workload.attention, step.compiled, step.seconds) == ("sdpa", True, 1)
    assert [step] == read(ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("8192", "8,192", "line 2: 12 values for 11 columns"),
        ("sdpa,1", "sdpa,TRUE", "line 2: compiled is 'TRUE', not 0 or 1"),
        ("sdpa", "flash", "line 2: attention is 'flash', not eager or sdpa"),
        ("bf16", "fp4", "line 2: 'fp4' is not known"),
        (",", ";", "commas between the columns"),
        (ROWS, "", "names no columns"),
    ],
)
def test_what_could_be_misread_is_refused(read, old, new, message):
    with pytest.raises(lp.LaplacerError, match=message):
        read(ROWS.replace(old, new))
