"""Reads and works the explorer as a user would."""

from playwright.sync_api import expect

from tests.views.browser import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)

_TABLE = """(table) => [...table.tBodies[0].rows].map((row) => [...row.cells].map(
    (cell) => cell.querySelector("[title]")?.title ?? (cell.querySelector(".pk-rank") ?? cell).textContent
))"""
_CLASHES = """(root) => [...root.querySelectorAll("svg")].flatMap((drawing) => {
    const texts = [...drawing.querySelectorAll("text")].filter((text) => text.getBoundingClientRect().width);
    const shown = texts.map((text) => [text.textContent, text.getBoundingClientRect()]);
    const frame = drawing.getBoundingClientRect();
    const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
    // A line's box is taller than its letters.
    const clash = (a, b) => shared(a, b, "left", "right") > 1 && shared(a, b, "top", "bottom") > 2;
    const cut = (box) => shared(box, frame, "left", "right") < box.width - 1.5
        || shared(box, frame, "top", "bottom") < box.height - 2;
    return shown.flatMap(([text, box], at) => [
        ...(cut(box) ? [[text, "the edge"]] : []),
        ...shown.slice(at + 1).filter(([, other]) => clash(box, other)).map(([other]) => [text, other]),
    ]);
})"""

_CUT = """(root) => {
    const { right } = root.getBoundingClientRect();
    const inHtml = [...root.querySelectorAll(".pk-header *, .pk-main *:not(svg *, .pk-code, .pk-code *)")];
    const isClipped = (element) =>
        getComputedStyle(element).overflowX !== "visible" && element.scrollWidth > element.clientWidth + 1;
    const isCut = (element) => element.getBoundingClientRect().right > right || isClipped(element);
    const shortened = [...root.querySelectorAll(".pk-axis")].filter((name) => name.textContent.includes("…"));
    return [...inHtml.filter(isCut), ...shortened].map((element) => element.textContent.slice(0, 60));
}"""


def point_at(root, panel, down, across=0.5, *, click=True):
    """Clicks or hovers the place at these fractions of a tensor's picture."""
    frame = root.locator(f"[data-panel={panel}] .pk-frame")
    frame.scroll_into_view_if_needed()
    box, mouse = frame.bounding_box(), root.page.mouse
    (mouse.click if click else mouse.move)(box["x"] + across * box["width"], box["y"] + down * box["height"])


def enter(root, field, text):
    root.get_by_label(field, exact=True).fill(text)
    root.page.keyboard.press("Enter")


def open_tab(root, name):
    root.get_by_role("tab", name=name).click()
    root.locator(".pk-pane[aria-busy=false]").wait_for()


def rows_of(root, table):
    """A table's cells, with exact bytes and the first of several ranks."""
    return root.get_by_role("table", name=table).evaluate(_TABLE)


def expected_rows(plan, name, readers, *, chunk=None):
    """The rows that the table of pieces must show, from `plan.reads`."""
    writers = plan.source.chunks(plan.stored_names[name]).ranks
    return [
        [
            str(writers[read.chunk]),
            str(rank),
            plan.file_of(read),
            f"({', '.join(map(str, read.source_offsets))})",
            f"({', '.join(map(str, read.target_offsets))})",
            " × ".join(f"{size:,}" for size in read.sizes),
            f"{read.nbytes:,} bytes",
            f"{sum(stop - start for start, stop in plan.byte_ranges(read)):,} bytes",
        ]
        for rank in readers
        for read in plan.reads(rank)
        if read.name == name and chunk in (None, read.chunk)
    ]


def labels_of(root, panel):
    """The visible labels of a panel's boxes."""
    labels = root.locator(f"[data-panel={panel}] .pk-label:not(.pk-covered) text:first-of-type")
    return labels.all_text_contents()


def cut_text(root):
    """What ends in an ellipsis, reaches past the explorer's edge, or needs scrolling sideways."""
    return root.evaluate(_CUT)


def clashing_labels(root):
    return root.evaluate(_CLASHES)
