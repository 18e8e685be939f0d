"""Wrong results that a dishonest replica could propose. Each takes a settler and the closed round."""

from fedledger.node.documents import Report, read
from fedledger.node.federation import encode_model
from fedledger.node.settler import Workings
from fedledger.node.updates import Finding
from fedledger.storage.sealing import seal


def _with_report(settler, result, **changes):
    report = read(settler._blobs, result.report, Report).model_copy(update=changes)
    return result.model_copy(update={"model": report.model, "report": settler._blobs.add(report.encode())})


def _with_workings(settler, current, change):
    result = settler.propose(current)
    workings = settler._workings(read(settler._blobs, result.report, Report))
    data = Workings(**dict(workings) | change(workings)).encode()
    return _with_report(settler, result, workings=settler._blobs.add(seal(data, settler._federation.charter.reader)))


def shift_score(settler, current):
    result = settler.propose(current)
    (peer, score), *others = result.scores
    return result.model_copy(update={"scores": ((peer, score + 1), *others)})


def swap_model(settler, current):
    result = settler.propose(current)
    weights = settler._federation.weights(result.model)
    weights[0] = weights[0].nextafter(weights[0] + 1)
    return _with_report(settler, result, model=settler._blobs.add(encode_model(settler._federation.network, weights)))


def slash_honest(settler, current):
    result = settler.propose(current)
    return result.model_copy(update={"penalties": ((result.scores[0][0], True),)})


def drop_update(settler, current):
    victim = min(current.submissions)
    settler.examine = lambda current, peer, insist=False: (
        settler.findings.__setitem__(peer, Finding("missing")) or settler.findings[peer]
        if peer == victim
        else type(settler).examine(settler, current, peer)
    )
    try:
        return settler.propose(current)
    finally:
        del settler.examine


def omit_line(settler, current):
    result = settler.propose(current)
    return _with_report(settler, result, lines=read(settler._blobs, result.report, Report).lines[1:])


def inflate_accuracy(settler, current):
    return _with_report(settler, settler.propose(current), metrics={"accuracy": 1.0})


def bend_number(settler, current):
    return _with_workings(settler, current, lambda w: {"numbers": [w.numbers[0] * 1.01, *w.numbers[1:]]})


def poison_memory(settler, current):
    return _with_workings(settler, current, lambda w: {"memory": w.memory.model_copy(update={"best_loss": 99.0})})


def swap_moments(settler, current):
    return _with_workings(settler, current, lambda w: {"moments": w.moments[::-1]})
