import pytest
from PIL import Image

from fastai_mpt.__main__ import main
from fastai_mpt.demo import digits


def test_the_demo_on_image_folders_with_an_unreadable_file(tmp_path, capsys):
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        for index in range(6):
            Image.new("RGB", (20 + index, 30), colour).save(tmp_path / colour / f"{index}.png")
    (tmp_path / "red" / "broken.png").write_text("not a picture")
    assert main(["demo", "--data", str(tmp_path), "--epochs", "1"]) == 0
    output = capsys.readouterr().out
    assert "broken.png" in output and "to_mpt: " in output
    assert output.splitlines()[-1].startswith("accuracy") and output.splitlines()[-1].count("%") == 2


@pytest.mark.parametrize("folder, words", [("missing", "is not a folder"), (".", "0 image(s)")])
def test_a_wrong_folder(folder, words, capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--data", folder])
    assert words in capsys.readouterr().err


def test_the_digits_are_all_there():
    assert sum(len(loader.dataset) for loader in digits().loaders) == 1797
    assert [len(loader.dataset) for loader in digits(repeats=2).loaders] == [2 * 1437, 360]
