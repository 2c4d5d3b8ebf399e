"""What the ranks print, as a plain script sees it."""

import re

import pytest

import parakit as pk
from tests.cluster.kernel import wait_until


@pytest.fixture
def shown(cluster, capsys, monkeypatch):
    """Runs code and returns all its output, folded as a whole however slow the machine is."""
    monkeypatch.setattr("parakit.cluster.display.screens._FOLDING_SECONDS", 1000)

    def run(code, **options):
        capsys.readouterr()
        cluster.execute(code, **options)
        return capsys.readouterr()

    return run


def test_output_is_in_rank_order_whatever_came_first(shown):
    found = shown(
        "import time; time.sleep((3 - rank) / 20); print('a'); print(rank // 2); print('z', end='')"
    )
    assert found.out == "[ranks 0–3] a\n[ranks 0–1] 0\n[ranks 2–3] 1\n[ranks 0–3] z\n"


def test_native_output_warnings_and_logging_arrive_in_order(shown):
    found = shown(
        """
        import ctypes, logging, os, subprocess, warnings
        print("python")
        os.write(1, "descriptor é\\n".encode())
        subprocess.run(["echo", "child"])
        print("python again")
        ctypes.CDLL(None).printf(b"printf\\n")
        warnings.warn("careful")
        logging.getLogger("mine").error("logged")
        """,
        ranks=[0, 1],
    )
    assert found.out.replace("[ranks 0–1] ", "") == "python\ndescriptor é\nchild\npython again\nprintf\n"
    assert re.search(r"(?s)\[ranks 0–1\] cell \d+:8: UserWarning: careful.*\[ranks 0–1\] logged", found.err)


@pytest.mark.parametrize("write", ["print(line)", "os.write(1, b'%d\\n' % line)"])
def test_a_flood_is_cut_with_a_notice_and_keeps_both_ends(shown, write):
    found = shown(f"import os\nfor line in range(40_000): _ = {write}", ranks=0)
    numbers = [int(line.split()[-1]) for line in found.out.splitlines()]
    assert numbers == [*range(len(numbers) - 10), *range(39_990, 40_000)]
    assert f"[{40_000 - len(numbers):,} lines of output were cut here]" in found.err
    assert shown("print('again')", ranks=0).out == "[rank 0] again\n"


def test_a_flood_of_displays_keeps_the_last(shown):
    found = shown("for n in range(1200): display({'text/html': '', 'text/plain': str(n)}, raw=True)", ranks=0)
    assert found.out.splitlines()[-2:] == ["[rank 0] 999", "[rank 0] 1199"]
    assert "only the last is shown" in found.err


def test_one_huge_line_is_cut(shown):
    found = shown("print('x' * 5_000_000)", ranks=0)
    assert len(found.out) < 2000
    assert "only the end follows" in found.err


def test_finished_bars_hold_no_times(shown):
    found = shown("""
        from tqdm import tqdm
        for _ in tqdm(range(2), desc="outer"):
            for _ in tqdm(range(3), leave=False):
                pass
            tqdm.write("epoch")
        for _ in tqdm(iter(range(4)), desc="stream"):
            pass
    """)
    assert found.out == "[ranks 0–3] epoch\n" * 2
    assert found.err == "[ranks 0–3] outer: 100%|██████████| 2/2\n[ranks 0–3] stream: 4it\n"


def test_the_last_expression_is_shown_and_a_dtensor_starts_no_collective(cluster, shown):
    assert shown("d = pk.distribute(torch.ones(7), pk.Layout(pk.Mesh(dp=4), 'dp')); d;").out == ""
    assert shown("[d]", ranks=2).out == "[rank 2] [DTensor((7,), 'float32', Layout(Mesh(dp=4), 'dp'))]\n"
    assert cluster.collectives().events == ()


def test_ipython_syntax_works(shown):
    assert shown("name = 'x'\n!echo {name}", ranks=0).out == "[rank 0] x\n"


def test_a_data_loader_worker_prints(shown):
    found = shown(
        """
        loader = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda x: print("worker") or x)
        list(loader)
        """,
        ranks=0,
    )
    assert found.out == "[rank 0] worker\n[rank 0] [[1]]\n"


def test_output_before_an_error_is_kept(shown, capsys):
    with pytest.raises(pk.RankError):
        shown("print('before'); dist.barrier(); 1 / 0")
    assert capsys.readouterr().out == "[ranks 0–3] before\n"


def test_a_script_sees_lines_while_the_cell_runs(cluster, tmp_path, monkeypatch):
    class Screen:
        def write(self, text):
            if "early" in text:
                (tmp_path / "seen").touch()

        def flush(self):
            pass

    monkeypatch.setattr("sys.stdout", Screen())
    cluster.run(lambda: (print("early"), wait_until((tmp_path / "seen").exists)))
