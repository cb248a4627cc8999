import pytest

from wheelmill._release.simple import read_links

NAME = "tiny-1.0+cu128-py3-none-any.whl"


@pytest.mark.parametrize("text", [NAME, "tiny-1.0+cu128-py3-non..&gt;", f"cu128/{NAME}"])
@pytest.mark.parametrize("page", ["index.html", "served-as-plain.txt"])
def test_a_file_is_named_by_its_address(serve, tmp_path, page, text):
    (tmp_path / page).write_text(f'<a href="f/{NAME.replace("+", "%2B")}#sha256=ab">{text}</a>')
    links = read_links(serve(tmp_path) + page, None)
    assert list(links) == [NAME]
    assert (links[NAME].version, links[NAME].digests) == ("1.0+cu128", {"sha256": "ab"})
