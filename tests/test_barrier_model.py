"""Models of the barrier and of the eager inboxes, searched over every interleaving of a weak memory.

A store stays in flight for any length of time, and only stores to one address keep their order. A release waits until
its rank's earlier data has landed. Epochs have four bits here, and start just before they wrap.
"""

import pytest

WRAP, FIRST_EPOCH = 16, 14
# Round k: write version k of src; meet; read the others'. A two-shot root then overwrites them with the result.
ONE_SHOT = ("write", "enter", "read", "leave")
TWO_SHOT = ("write", "enter", "root reads", "root pushes", "leave", "read result")
TWO_CALLS_ONE_WAIT = ("write", "enter", "read", "enter again", "read", "leave")


def program(rank, ranks, steps, rounds, planted):
    listed, epoch = [], FIRST_EPOCH
    for version in range(1, rounds + 1):
        others, is_root = [other for other in range(ranks) if other != rank], version % ranks == rank
        for step in steps:
            if step == "write":
                listed.append(("store", ("src", rank), version))
            elif step == "read" or (step == "root reads" and is_root):
                listed += [("expect", ("src", other), version) for other in others]
            elif step == "root pushes" and is_root:
                listed += [("store", ("src", other), -version) for other in range(ranks)]
            elif step == "read result":
                listed.append(("expect", ("src", rank), -version))
            elif step.startswith("enter") or (step == "leave" and planted != "no exit barrier"):
                epoch = (epoch + 1) % WRAP
                phase = 0 if planted == "one phase" else epoch % 2
                listed += [("release", ("flag", other, phase, rank), (epoch, step)) for other in others]
                listed += [("await", ("flag", rank, phase, other), (epoch, step)) for other in others]
    return listed


def eager_program(rank, ranks, steps, rounds, planted):
    """`steps` is the number of shots, and a letter has two words in a team of two. Rank 0 is the root."""
    listed, words = [], range(2 if ranks == 2 else 1)
    for version in range(1, rounds + 1):
        letter = (0 if planted == "no count" else version % 4, version)

        def send(receivers, side, letter=letter):
            return [("store", (other, side, rank, word), letter) for other in receivers for word in words]

        def receive(senders, side, letter=letter):
            kinds = ("match", "expect" if planted == "one tag" else "match")
            return [(kinds[word], (rank, side, other, word), letter) for other in senders for word in words]

        others, side = [other for other in range(ranks) if other != rank], version % 2 * (planted != "one side")
        if steps == 1:
            listed += send(others, side) + receive(others, side)
        else:
            listed += send([0], 0) + receive([0], 1) if rank else receive(others, 0) + send(others, 1)
    return listed


def first_fault(ranks, steps, rounds=2, planted=None, program=program):
    programs = [program(rank, ranks, steps, rounds, planted) for rank in range(ranks)]
    start = ((0,) * ranks, frozenset(), ((),) * ranks)
    seen, waiting = {start}, [start]
    while waiting:
        places, stored, in_flight = waiting.pop()
        memory, following = dict(stored), []
        for rank, own in enumerate(in_flight):

            def after(place, flying, changes=(), rank=rank, places=places, memory=memory, in_flight=in_flight):
                moved = (*places[:rank], place, *places[rank + 1 :])
                return (
                    moved,
                    frozenset((memory | dict(changes)).items()),
                    (*in_flight[:rank], flying, *in_flight[rank + 1 :]),
                )

            for index, (address, value) in enumerate(own):
                if all(address != earlier for earlier, _ in own[:index]):
                    following.append(after(places[rank], own[:index] + own[index + 1 :], [(address, value)]))
            if places[rank] == len(programs[rank]):
                continue
            kind, address, value = programs[rank][places[rank]]
            visible = (memory | dict(own)).get(address)
            if kind == "await":
                epoch, call = visible or (FIRST_EPOCH, None)
                if epoch < value[0] if planted == "plain comparison" else (epoch - value[0]) % WRAP >= WRAP // 2:
                    continue
                if call != value[1]:
                    return "a false disagreement"
            if kind == "match" and (visible or (0, 0))[0] != value[0]:
                continue
            if kind in ("expect", "match") and visible != value:
                return "a wrong value"
            if kind == "release" and planted != "no release" and any(flying[0] == "src" for flying, _ in own):
                continue
            following.append(after(places[rank] + 1, (*own, (address, value)) if kind in ("store", "release") else own))
        if not following and places != tuple(map(len, programs)):
            return "a deadlock"
        waiting += set(following) - seen
        seen.update(following)
    return None


@pytest.mark.parametrize("steps", [ONE_SHOT, TWO_SHOT, TWO_CALLS_ONE_WAIT])
@pytest.mark.parametrize(("ranks", "rounds"), [(2, 10), (3, 2)])
def test_no_interleaving_goes_wrong(steps, ranks, rounds):
    assert first_fault(ranks, steps, rounds) is None


@pytest.mark.parametrize(
    ("planted", "fault"),
    [
        ("no exit barrier", "a wrong value"),
        ("no release", "a wrong value"),
        ("one phase", "a false disagreement"),
        ("plain comparison", "a false disagreement"),
    ],
)
def test_a_planted_fault_is_found(planted, fault):
    assert first_fault(2, ONE_SHOT, planted=planted) == fault


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize(("ranks", "rounds"), [(2, 10), (3, 5)])
def test_no_interleaving_of_eager_letters_goes_wrong(shots, ranks, rounds):
    assert first_fault(ranks, shots, rounds, program=eager_program) is None


@pytest.mark.parametrize(
    ("planted", "fault"), [("no count", "a wrong value"), ("one tag", "a wrong value"), ("one side", "a deadlock")]
)
def test_a_planted_fault_in_the_inboxes_is_found(planted, fault):
    assert first_fault(2, 1, 3, planted, eager_program) == fault
