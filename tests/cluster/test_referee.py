"""The referee and the folding of output, without any process."""

from hypothesis import given, settings
from hypothesis import strategies as st

from parakit.cluster.controller.diagnosis import diagnose
from parakit.cluster.controller.referee import Referee
from parakit.cluster.display.transcript import fold, visible
from parakit.cluster.protocol.collectives import Call, Signature
from parakit.cluster.protocol.messages import Output

RANKS = (0, 1, 2, 3)
GROUPS = [RANKS, (0, 1), (2, 3), (0, 2), (1, 3)]
PAIRS = [(a, b) for a in RANKS for b in RANKS if a != b]


def make_call(rank, serial, operation, members=RANKS, peer=None, detail=""):
    return Call(
        rank, serial, Signature(operation, detail, peer=peer), str(members), members, "", "", "", False
    )


def programs_of(steps):
    """Each rank's calls. They come from one global order, so they cannot deadlock."""
    programs = {rank: [] for rank in RANKS}
    for serial, (kind, ranks) in enumerate(steps):
        for place, rank in enumerate(ranks):
            if kind == "collective":
                programs[rank].append(make_call(rank, serial, "barrier", ranks))
            else:
                programs[rank].append(make_call(rank, serial, ("send", "recv")[place], peer=ranks[1 - place]))
    return programs


def play(programs, random):
    """Runs the ranks in a random order. Returns what the referee said after each move."""
    referee, verdicts = Referee(), []
    referee.running = set(RANKS)
    while referee.busy:
        rank = random.choice(sorted(referee.busy))
        if not programs[rank]:
            referee.running.remove(rank)
        else:
            call = programs[rank].pop(0)
            referee.add(call)
            referee.block(rank, call.id)
            for meeting in referee.ready():
                for released in meeting:
                    referee.remove(released)
        verdicts.append(diagnose(referee, RANKS))
    return verdicts


STEP = st.tuples(st.just("collective"), st.sampled_from(GROUPS)) | st.tuples(
    st.just("message"), st.sampled_from(PAIRS)
)


@settings(max_examples=50)
@given(st.lists(STEP, max_size=12), st.randoms(use_true_random=True))
def test_a_sound_program_is_never_a_deadlock_however_slow_a_rank_is(steps, random):
    programs = programs_of(steps)
    assert not any(play(programs, random))
    assert not any(programs.values())


@settings(max_examples=50)
@given(st.lists(STEP, min_size=1, max_size=12), st.randoms(use_true_random=True))
def test_any_missing_call_is_found(steps, random):
    programs = programs_of(steps)
    program = random.choice([program for program in programs.values() if program])
    program.pop(random.randrange(len(program)))
    assert play(programs, random)[-1]


def test_a_later_send_does_not_overtake_a_mismatched_one():
    referee = Referee()
    referee.add(make_call(1, 0, "recv", peer=0, detail="small"))
    referee.add(make_call(0, 0, "send", peer=1, detail="large"))
    referee.add(make_call(0, 1, "send", peer=1, detail="small"))
    assert list(referee.ready()) == []


@settings(max_examples=50)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=6), min_size=1, max_size=4))
def test_folding_keeps_every_line_of_every_rank_in_order(lines):
    folded = fold({rank: [Output("stdout", line) for line in own] for rank, own in enumerate(lines)})
    for rank, own in enumerate(lines):
        assert [each.output.text for each in folded if rank in each.ranks] == own


def test_a_rank_clears_and_updates_only_its_own_output():
    outputs = [Output("stdout", "gone"), Output("clear"), Output("stdout", "old", display_id="a")]
    outputs += [Output("stdout", "line"), Output("stdout", "new", display_id="a")]
    assert [each.text for each in visible(outputs)] == ["new", "line"]
