import braceexpand
import fsspec
import pytest
from faulty_http import serve
from storage_kit import put, report

from shardline.sources.errors import DataError, LimitError, NotFoundError, ReadError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.storage import (
    Cache,
    Storage,
    Transport,
    basename,
    join,
    redact,
    refuse_command,
    sibling,
    with_suffix,
)

TAR = (".tar",)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:SECRET@host/a.tar?sig=SECRET&SECRET", "https://host/a.tar?sig=***&***"),
        ("https://host:8080/me@x/a.tar", "https://host:8080/me@x/a.tar"),
        ("s3://key:SEC/RET@bucket/a.tar", "s3://bucket/a.tar"),
        ("hf://datasets/o/n@v1/a.tar", "hf://datasets/o/n@v1/a.tar"),
        ("simplecache::https://host/a.tar?t=SECRET", "simplecache::https://host/a.tar?t=***"),
        (
            "pipe:curl -H 'Authorization: Bearer SECRET' 'https://h/a.tar?t=SECRET'",
            "pipe:curl *** https://h/a.tar?t=***",
        ),
        ("pipe:TOKEN=SECRET fetch data/a.tar", "pipe:*** data/a.tar"),
        ("data/what?.tar", "data/what?.tar"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown == redact(shown)


def test_names_keep_the_query():
    url = "https://h/d/a%20b.tar?sig=x/y"
    assert basename(url) == "a b.tar"
    assert with_suffix(url, ".idx") == "https://h/d/a%20b.tar.idx?sig=x/y"
    assert sibling(url, "c #.json") == "https://h/d/c%20%23.json?sig=x/y"
    assert join("s3://b/d/", "e/a b") == "s3://b/d/e/a b"
    assert with_suffix("zip://a.tar::s3://b/x.zip", ".idx") == "zip://a.tar.idx::s3://b/x.zip"


@pytest.mark.parametrize("name", ["-", "pipe:echo hi"])
def test_a_listed_name_is_never_a_command(name, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="never run"):
        refuse_command(name, "list.json")
    monkeypatch.chdir(tmp_path)
    data = put(tmp_path / name, 10)
    storage = Storage()
    for url in (*storage.expand("*", TAR), sibling("list.json", name), join("", name)):
        assert storage.is_local(url) and storage.read(url) == data


def test_lists_braces_and_chains_need_no_io():
    storage = Storage()
    assert storage.expand(["b.tar", "a{10..8}.tar::s3://b/{x,y}.tar", "b.tar"], TAR) == [
        *("b.tar", "a10.tar", "a9.tar", "a8.tar", "s3://b/x.tar", "s3://b/y.tar", "b.tar")
    ]
    whole = ["simplecache::memory://a.tar", "http://[::1]:1/a.tar?x=1", "http://127.0.0.1:1/b[1].tar", "-"]
    assert storage.expand("::".join(whole), TAR) == whole
    assert len(storage.expand("http://127.0.0.1:1/{00000..99999}.tar", TAR)) == 100_000
    assert not storage.counters


@pytest.mark.parametrize("pattern", ["{1..9}{a..c}", "{a,b{1..10..3},{x,y}z}", "{x{5..-1}}", "a,b{,c}"])
def test_the_brace_limit_is_exact(pattern):
    count = len(list(braceexpand.braceexpand(pattern)))
    assert len(Storage(limits=Limits(brace_expansion=count)).expand(pattern + ".tar", TAR)) == count
    with pytest.raises(LimitError, match="brace_expansion"):
        Storage(limits=Limits(brace_expansion=count - 1)).expand(pattern + ".tar", TAR)


def test_a_vast_range_is_refused_unmade():
    with pytest.raises(LimitError):
        Storage().expand("{0..999999999999999}.tar", TAR)


@pytest.mark.parametrize("urls", [[], "", "a.tar::", 5, [b"a"], "http://127.0.0.1/{0..3.tar?t=" + "SECRET"])
def test_bad_urls(urls):
    with pytest.raises(UsageError) as caught:
        Storage().expand(urls, TAR)
    assert "SECRET" not in report(caught.value)


@pytest.mark.parametrize("kind", ["path", "file", "memory"])
def test_globs_and_folders(kind, tmp_path):
    root = {"path": "", "file": "file://", "memory": "memory://"}[kind] + str(tmp_path)
    clutter = ["1.tar.idx", ".3.tar", "4.tar.part", "README.md"]
    for name in ["10.tar", "2.tar", "1.tar", "sub/a[1].tar", "sub/deep/b.tar", *clutter]:
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(b"x")

    def names(pattern):
        return [url.removeprefix(root + "/") for url in Storage().expand(root + pattern, TAR)]

    for pattern in ("", "/", "/*", "/*.tar", "/*.tar*"):
        assert names(pattern) == ["1.tar", "2.tar", "10.tar"]
    assert names("/?.tar") == names("/[12].tar") == ["1.tar", "2.tar"]
    assert names("/sub/a[1].tar") == names("/*/*.tar") == ["sub/a[1].tar"]
    assert names("/**/*.tar") == ["1.tar", "2.tar", "10.tar", "sub/a[1].tar", "sub/deep/b.tar"]
    assert len(list(Storage().walk(root))) == 9
    for pattern in ("/*.tgz", "/none/*.tar", "/none/", "/{1,7}*.tar"):
        with pytest.raises(NotFoundError):
            names(pattern)


def test_an_http_folder_is_listed_and_a_failed_listing_raises(tmp_path):
    page = b"""<a href="../">up</a> <a href="?C=N">sort</a> <a href='10.tar'>x</a>
        <A HREF="/d/a%20b.tar">x</a>
        <a href="2.tar">x</a> <a href="sub/">x</a> <a href="mailto:x">x</a> <a href="pipe:echo a.tar">x</a>"""

    def intercept(request):
        return request.answer(200, body=page) if request.path == "/d/?k=v" else request.answer(503)

    with serve(tmp_path, intercept=intercept) as server, Storage(transport=Transport(deadline=0)) as storage:
        expected = [f"{server.url}/d/{name}.tar?k=v" for name in ("2", "10", "a%20b")]
        assert storage.expand(f"{server.url}/d/*.tar?k=v", TAR) == expected
        with pytest.raises(ReadError, match="503"):
            storage.expand(f"{server.url}/d/**/*.tar?k=v", TAR)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Transport(read_ahead=0),
        lambda: Transport(connections=1.5),
        lambda: Transport(timeout=0),
        lambda: Transport(deadline=-1),
        lambda: Cache("s3://bucket"),
        lambda: Storage(cache=True),
        lambda: Storage(transport={}),
        lambda: Storage().read("nosuchprotocol://a"),
    ],
)
def test_bad_settings(make):
    with pytest.raises(UsageError):
        make()


@pytest.mark.parametrize("query", ["ip=2001:db8::1&sig=x", "role=arn:aws:iam::1:role/a", "sig=x::", "a=::b::c"])
def test_two_colons_in_a_query_do_not_end_the_url(query):
    url = f"http://127.0.0.1:1/a.tar?{query}"
    assert Storage().expand(url, TAR) == [url]
    assert Storage().expand(f"{url}&z::{url}&z::b.tar", TAR) == [f"{url}&z", f"{url}&z", "b.tar"]
