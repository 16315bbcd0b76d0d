"""Lists of images and pairs, as spreadsheets and other operating systems save them."""

import unicodedata

import pytest

from jaxrestore.config import Source
from jaxrestore.data.datasets import TRAIN_SPLITS, Dataset
from jaxrestore.data.lists import read_file_list, read_pair_list
from jaxrestore.errors import InputError
from tests.data.helpers import assert_pairs_match, create_empty_files, get_relative_names
from tests.synthetic_datasets import write_image_pair

NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
DIRECTORIES = "x y mask source compressed noisy target gt_images raw original high_iso low_iso"


@pytest.fixture
def read_pairs(tmp_path):
    """Returns a function that reads a list of pairs, in which @ stands for the file name."""
    create_empty_files(tmp_path, *(f"{name}/{NFC}.png" for name in DIRECTORIES.split()))

    def read_list(text, encoding="utf-8"):
        (tmp_path / "pairs.csv").write_bytes(text.replace("@", f"{NFC}.png").encode(encoding))
        return get_relative_names(tmp_path, read_pair_list(tmp_path / "pairs.csv"))

    return read_list


@pytest.mark.parametrize(
    "text",
    [
        "input,target\nx/@,y/@",
        "target,input\ny/@,x/@",
        "GT Path;LQ Path\r\ny\\@;x\\@\r\n;\r\n",
        'sep=;\n"id";"clean";"notes";"noisy"\n1;"y/@";"two\nlines; ""quoted""";"x/@"\n',
        "Clean set,\n\nmask,target,input,sigma\nmask/@,y/@,x/@,25",
        "# target input\ny/@ x/@",
        "target,input\ny/@\tx/@",
        "source\ttarget\nx/@\ty/@",
        "source,compressed\ny/@,x/@",
        "noise_free,other\ny/@,x/@",
        "file1,file2\nx/@,y/@",
        "7,x/@,y/@,0.5\nTotal,,,0.5",
        f"x/{NFD}.png,Y/{NFD}.PNG",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_pair_list_accepts_each_format(read_pairs, text, encoding):
    assert read_pairs(text, encoding) == [[f"x/{NFC}.png", f"y/{NFC}.png"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_read_pair_list_detects_encoding_without_bom(read_pairs, encoding):
    assert read_pairs("x/@;y/@\r\n", encoding) == [[f"x/{NFC}.png", f"y/{NFC}.png"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("compressed/@,source/@", ["compressed", "source"]),
        ("source/@,noisy/@", ["noisy", "source"]),
        ("source/@,target/@", ["source", "target"]),
        ("gt_images/@,x/@", ["x", "gt_images"]),
        ("high_iso/@,low_iso/@", ["high_iso", "low_iso"]),
        ("input,target\ntarget/@,noisy/@", ["target", "noisy"]),
        ("input,target\nx/@,source/@", ["x", "source"]),
    ],
)
def test_read_pair_list_infers_column_order(read_pairs, text, expected):
    assert read_pairs(text) == [[f"{name}/{NFC}.png" for name in expected]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x/@,source/@", "'source' can name .* add a header row"),
        ("source/@,x/@", "'source' can name .* add a header row"),
        ("x/@,raw/@", "'raw' can name"),
        ("original/@,x/@", "'original' can name"),
        ("source,other\nx/@,y/@", "line 1: .* name them input and target"),
        ("gt,clean\nx/@,y/@", "line 1: .* name them input and target"),
        ("input,target\n", "lists no image files"),
        ("", "lists no image files"),
        ("x/@,y/@,mask/@", "3 columns of files"),
        ("x/missing.png,y/missing.png\nx/@,y/@", "line 1: .* does not name two files"),
        ("input,target,mask\nx/@,y/@,mask/@\nx/@,,mask/@", "line 3: .* does not name two files"),
        ("input,target,mask\nx/@,y/missing.png,mask/@", "line 2: .* does not name two files"),
    ],
)
def test_read_pair_list_rejects_ambiguous_or_incomplete_list(read_pairs, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(text)


def test_read_file_list_skips_header_and_extra_columns(tmp_path):
    create_empty_files(tmp_path, f"{NFD}/1.png")
    (tmp_path / "list.csv").write_text(f"id,path,width\n1,{NFC}/1.png,8\n")
    assert [image.name for _, image in read_file_list(tmp_path / "list.csv")] == [
        f"{tmp_path}/{NFD}/1.png"
    ]


def test_read_file_list_accepts_basicsr_meta_info(tmp_path):
    names = ["a.png", "b (2).png", "c.png"]
    create_empty_files(tmp_path, *names)
    (tmp_path / "meta_info.txt").write_text("a.png (8,8,3)\nb (2).png (8, 8, 3) 1\r\nc.png\n")
    assert [name for name, _ in read_file_list(tmp_path / "meta_info.txt")] == names


def find_listed_pairs(inputs, targets=None):
    return Dataset(Source(None, inputs, targets)).find_pairs(TRAIN_SPLITS)


@pytest.mark.parametrize(
    "text",
    [
        "x/1.png\nx/a b.png",
        "\ufeffx/1.png\r\nx/a b.png\r\n\r\n",
        '# inputs\n "x\\1.png" \n\n./x/a b.png\t\n',
    ],
)
def test_find_pairs_matches_two_lists_by_line(tmp_path, text):
    write_image_pair(tmp_path, "x/1.png", "y/9.png")
    write_image_pair(tmp_path, "x/a b.png", "y/3.png")
    (tmp_path / "in.txt").write_text(text, newline="")
    (tmp_path / "gt.txt").write_text(f"y/9.png\n{tmp_path}/y/3.png\n")
    assert_pairs_match(find_listed_pairs(tmp_path / "in.txt", tmp_path / "gt.txt"), 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x/1.png\nx/1.png", "lists 2 files but .* lists 1"),
        (b"\nx/2.png", "line 2: there is no file"),
        (b"\x81\x8d\x00\xd8\x90", "not a text file"),
    ],
)
def test_find_pairs_rejects_invalid_list(tmp_path, content, message):
    create_empty_files(tmp_path, "x/1.png", "y/1.png")
    (tmp_path / "in.txt").write_bytes(content)
    (tmp_path / "gt.txt").write_text("y/1.png")
    with pytest.raises(InputError, match=message):
        find_listed_pairs(tmp_path / "in.txt", tmp_path / "gt.txt")


@pytest.mark.parametrize(
    "line",
    [
        "my inputs/{0}, v2.png done/{0}.png",
        "my inputs/{0}, v2.png\tdone/{0}.png",
        '"my inputs/{0}, v2.png","done/{0}.png"',
        "my inputs\\{0}, v2.png;done\\{0}.png;",
        "gt/{0}.png, my inputs/{0}, v2.png",
    ],
)
def test_find_pairs_splits_lines_whose_paths_contain_delimiters(tmp_path, line):
    templates = "my inputs/{0}, v2.png", "done/{0}.png", "gt/{0}.png"
    create_empty_files(tmp_path, *(name.format(index) for name in templates for index in range(2)))
    list_path = tmp_path / "pairs.txt"
    list_path.write_text("".join(line.format(index) + "\r\n" for index in range(2)))
    target_directory = "gt" if line.startswith("gt") else "done"
    assert get_relative_names(tmp_path, find_listed_pairs(list_path)) == [
        [f"my inputs/{index}, v2.png", f"{target_directory}/{index}.png"] for index in range(2)
    ]
    with pytest.raises(InputError, match="line 1 has two files"):
        read_file_list(list_path)
    list_path.write_text(line.format(0) + "\n" + line.format(2))
    with pytest.raises(InputError, match=r"line 2: .* does not name two files"):
        find_listed_pairs(list_path)
