import pytest

from tests.views.browser import WatchedPage, chromium, jupyter_lab


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def offline(browser, tmp_path):
    """Opens an explorer's offline page. The test fails on a console error or on any request."""
    opened = []

    def open_page(explorer, page=None, **options):
        address = explorer.to_html(tmp_path / f"{len(opened)}.html", **page or {}).as_uri()
        opened.append(WatchedPage(browser, address, **options))
        opened[-1].page.goto(address)
        opened[-1].page.wait_for_selector(".pk-pane[aria-busy=false]")
        return opened[-1].page

    yield open_page
    for watched in opened:
        watched.page.close()
    assert [(watched.errors, watched.strays) for watched in opened] == [([], [])] * len(opened)
