import math
import struct

import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedledger import BadInput
from fedledger.common.files import Unreadable
from fedledger.learning.codecs.coder import Coder
from fedledger.learning.tasks import load_task
from fedledger.learning.tasks.task import mlp
from fedledger.learning.weights import Network, WrongTensors, parse
from fedledger.node.peer import local_peers
from fedledger.node.residual import Residual
from fedledger.node.updates import examine
from fedledger.planfile import make_plan
from fedledger.privacy.budget import Budget
from fedledger.storage.sealing import new_key, recipient_of, seal

LOSSY = "top-k", "int8", "sign"
ALL = "dense", *LOSSY
NETWORK = Network(nn.Linear(43, 7))
WEIGHTS = 43 * 7

HALF = """
import torch
from fedledger.plugins import Codec

class Half(Codec):
    def limit(self, shape):
        return 2 * shape.numel()

    def encode(self, change):
        return change.half().numpy().tobytes()

    def decode(self, data, shape):
        return torch.frombuffer(data, dtype=torch.float16).view(shape).float()
"""


def coder_for(codec, network=NETWORK, **keys):
    return Coder(make_plan({"aggregation": {"codec": codec, **keys}}), network)


CODERS = {codec: coder_for(codec) for codec in ALL}


def through(coder, change):
    return coder.decode(coder.parse(coder.encode(change, ""))[1])


def with_code(codec, code):
    tensors = parse(CODERS[codec].encode(torch.ones(NETWORK.size), ""))[1]
    return tensors | {"0": {"dtype": "U8", "shape": [len(code)], "data": bytearray(code)}}


@st.composite
def changes(draw):
    """Of any size, from dense to mostly zero."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    values = torch.randn(NETWORK.size, generator=generator) * 10.0 ** draw(st.integers(-15, 15))
    return values * (torch.rand(NETWORK.size, generator=generator) < draw(st.sampled_from([0, 0.01, 0.5, 1])))


def norm(values):
    return float(values.double().norm())


@given(st.binary(min_size=4 * NETWORK.size, max_size=4 * NETWORK.size))
def test_dense_gives_back_every_bit(raw):
    assert through(CODERS["dense"], torch.frombuffer(bytearray(raw), dtype=torch.float32)).numpy().tobytes() == raw


@given(changes())
def test_int8_is_within_half_a_step(change):
    assert (through(CODERS["int8"], change) - change).abs().max() <= change[:WEIGHTS].abs().max() / 253.9


@given(changes())
def test_sign_keeps_signs_and_the_norm(change):
    found, change = through(CODERS["sign"], change)[:WEIGHTS], change[:WEIGHTS]
    assert torch.equal(found.sign()[change != 0], change.sign()[change != 0]) and len(found.abs().unique()) == 1
    assert norm(found) == pytest.approx(norm(change), rel=1e-6, abs=0)


def test_sign_does_not_push_the_weights_that_nobody_moved():
    change = torch.zeros(NETWORK.size).index_fill(0, torch.tensor(0), 1.0)
    total = sum(through(CODERS["sign"], change * (1 + peer / 100)).sign() for peer in range(100))
    assert total[0] == 100 and total[1:].abs().max() < 50


@given(changes(), st.floats(0.001, 0.4))
def test_top_k_keeps_the_largest_as_they_are_or_at_the_wholes_norm(change, keep):
    found, weights = through(coder_for("top-k", keep=keep), change)[:WEIGHTS], change[:WEIGHTS]
    assert torch.equal(found[found != 0], weights[found != 0])
    assert norm(found) == pytest.approx(norm(weights.abs().topk(math.ceil(keep * WEIGHTS)).values), abs=0, rel=1e-9)
    rescaled = through(coder_for("top-k", keep=keep, error_feedback=False), change)[:WEIGHTS]
    assert torch.equal(rescaled.sign(), found.sign()) and norm(rescaled) == pytest.approx(norm(weights), 1e-6, 0)


@pytest.mark.parametrize(
    ("codec", "code", "first"),
    [
        ("sign", struct.pack("<f", 0.1) + b"\xa0" + bytes(37), [0.1, -0.1, 0.1, -0.1]),
        ("int8", struct.pack("<f3b", 0.1, 2, -128, 1) + bytes(298), [0.2, -12.8, 0.1, 0]),
        ("top-k", struct.pack("<IfIf", 1, 0.1, 3, -7), [0, 0.1, 0, -7]),
    ],
)
def test_the_bytes_mean_what_the_manual_says(codec, code, first):
    assert torch.equal(CODERS[codec].decode(with_code(codec, code))[:4], torch.tensor(first))


@given(st.sampled_from(LOSSY), st.data())
def test_any_code_is_unreadable_or_has_the_models_size(codec, data):
    limit = CODERS[codec].codec.limit(torch.Size([7, 43]))
    size = data.draw(st.sampled_from([limit, 8]) | st.integers(0, limit + 8))
    try:
        change = CODERS[codec].decode(with_code(codec, data.draw(st.binary(min_size=size, max_size=size))))
    except Unreadable as error:
        assert isinstance(error, WrongTensors) == (size > limit)
    else:
        assert (change.shape, change.dtype, size <= limit) == ((NETWORK.size,), torch.float32, True)


@given(st.sampled_from(ALL), st.integers(0, 300), st.binary(min_size=1, max_size=8))
def test_a_damaged_file_is_unreadable_or_has_the_models_size(codec, at, junk):
    data = CODERS[codec].encode(torch.ones(NETWORK.size), "header")
    try:
        change = CODERS[codec].decode(CODERS[codec].parse(data[:at] + junk + data[at + len(junk) :])[1])
    except Unreadable:
        return
    assert change.shape == (NETWORK.size,)


@pytest.mark.parametrize("extra", ["[" * 1500 + "]" * 1500, '"' + "x" * 5000 + '"'], ids=["deep", "long"])
def test_a_header_that_is_costly_to_read_is_unreadable(extra):
    def file(more):
        entry = f'{{"dtype":"U8","shape":[0],"data_offsets":[0,0],"more":{more}}}'
        header = f'{{"__metadata__":{{"fedledger":""}},"0":{entry}}}'.encode()
        return struct.pack("<Q", len(header)) + header

    assert CODERS["dense"].parse(file("[]"))[1].keys() == {"0"}
    with pytest.raises(Unreadable):
        CODERS["dense"].parse(file(extra))


@pytest.mark.parametrize("places", [(3, 3), (4, 3), (3, WEIGHTS), (3, 2**32 - 1)])
def test_places_that_repeat_or_lie_outside_are_unreadable(places):
    with pytest.raises(Unreadable, match="places"):
        CODERS["top-k"].decode(with_code("top-k", b"".join(struct.pack("<If", place, 1) for place in places)))


@pytest.mark.parametrize("codec", ALL)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors: {},
        lambda tensors: tensors | {"more": tensors["whole"]},
        lambda tensors: tensors | {"whole": tensors["whole"][:-4]},
        lambda tensors: {name: values.view("int8") for name, values in tensors.items()},
        lambda tensors: {name: values[None] for name, values in tensors.items()},
    ],
)
def test_other_names_types_or_shapes_are_the_wrong_tensors(codec, spoil):
    tensors = spoil(safetensors.numpy.load(CODERS[codec].encode(torch.ones(NETWORK.size), "")))
    with pytest.raises(WrongTensors):
        CODERS[codec].decode(dict(safetensors.deserialize(safetensors.numpy.save(tensors))))


@pytest.mark.parametrize("codec", LOSSY)
def test_small_tensors_and_running_statistics_go_whole(codec):
    network = Network(nn.Sequential(nn.Linear(3, 300), nn.BatchNorm1d(300), nn.Linear(300, 1)))
    change = torch.randn(network.size)
    found = through(coder_for(codec, network), change)
    assert torch.equal(found[network.trained - 1 :], change[network.trained - 1 :]) and not torch.equal(found, change)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.sampled_from(LOSSY), st.floats(0.01, 0.499))
def test_no_file_is_larger_than_a_dense_one_or_than_its_limit(widths, codec, keep):
    network = Network(nn.Sequential(*map(nn.Linear, widths, widths[1:])))
    coder, change = coder_for(codec, network, keep=keep), torch.randn(network.size)
    data = coder.encode(change, "x" * 500)
    assert len(data) <= len(coder_for("dense", network).encode(change, "x" * 500))
    assert len(seal(data, recipient_of(new_key()))) <= coder.max_file_bytes <= network.max_file_bytes


def test_sign_cuts_a_sealed_update_of_the_mlp_by_96_percent():
    network, reader = Network(mlp(784, 10)), recipient_of(new_key())
    sign, dense = (seal(coder_for(c, network).encode(network.weights(), "x" * 400), reader) for c in ("sign", "dense"))
    assert len(sign) < 0.04 * len(dense)


@pytest.mark.parametrize("codec", LOSSY)
def test_a_round_is_scored_followed_and_audited_and_bad_updates_get_their_verdicts(world, codec):
    w = world(f"aggregation.codec={codec}", "local.peers=7")
    w.submit(0, w.update(0, w.change(0).index_fill(0, torch.tensor(7), math.nan)))
    w.submit(1, w.update(1, w.change(1).index_fill(0, torch.tensor(7), 3e38)))
    w.submit(2, bytes(Coder(w.plan, w.federation.network).max_file_bytes + 1))
    lines = w.finish_round()
    verdicts = [lines[peer.address].verdict for peer in w.peers]
    assert verdicts == ["non-finite", "non-finite", "too-large", *["usable"] * 4]
    assert [(peer.earned > 0, peer.slashed) for peer in w.ledger().peers()] == [(False, 0)] * 3 + [(True, 0)] * 4
    assert lines[w.peers[3].address].size_bytes < 650 * 4 and w.audit().ok


def own_plan(folder, source):
    (folder / "mine.py").write_text(source)
    return make_plan({"aggregation": {"codec": "mine.py:Half"}}, folder / "plan.toml")


def test_a_users_codec_is_used_and_its_errors_are_verdicts(tmp_path):
    coder, change = Coder(own_plan(tmp_path, HALF), NETWORK), torch.randn(NETWORK.size)
    coder.check()
    assert torch.equal(through(coder, change)[:WEIGHTS], change[:WEIGHTS].half().float())
    with pytest.raises(Unreadable, match=r"mine\.py:Half cannot decode"):
        coder.decode(with_code("sign", b"odd"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("(Codec)", "", "subclass of fedledger.plugins.Codec"),
        ("2 * shape.numel()", "shape.numel()", "limit allows 1 to 301"),
        ("2 * shape.numel()", "None", "mine.py:Half"),
        (".numpy().tobytes()", ".tolist()", "mine.py:Half"),
        (".float()", "", "float32"),
        (".float()", ".float() / 0", "finite"),
    ],
)
def test_a_broken_codec_is_refused_by_name(tmp_path, old, new, said):
    with pytest.raises(BadInput, match=said):
        Coder(own_plan(tmp_path, HALF.replace(old, new)), NETWORK).check()


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_the_residual_of_an_update_that_left_counts(tmp_path, on_disk):
    residual, zero = Residual(tmp_path / "residual" if on_disk else None), torch.zeros(1)
    residual.draft(b"first", zero + 1)
    assert residual.added_to(zero) == 0
    residual.draft(b"second", zero + 2)
    for _ in range(2):
        residual.confirm(b"first")
        assert residual.added_to(zero) == 1
    assert len(list(tmp_path.iterdir())) == on_disk


@pytest.mark.parametrize("codec", ["top-k", "sign"])
def test_feedback_sends_everything_once_whatever_the_crashes(world, tmp_path, monkeypatch, codec):
    """Each round is tried by four processes in turn. The first three die: before, in and after the confirmation."""
    w, trained, sent = world(f"aggregation.codec={codec}", "privacy.mode=record", "local.peers=2"), [], []

    def restarted():
        task, budget = load_task(w.plan, 0), Budget(tmp_path / "budget")
        return local_peers(w.federation, w.plan, task, {0: w.keys.peers[0]}, lambda *_: budget, None, tmp_path)[0]

    def train(*_):
        trained.append(0.1 * torch.randn(650))
        return trained[-1]

    monkeypatch.setattr("fedledger.node.trainer.Trainer.train", train)
    draft, tried = Residual.draft, []
    for _ in range(3):
        for target, name, dying in (
            (Residual, "draft", lambda *given: draft(*given) or 1 / 0),
            (Residual, "confirm", lambda *_: 1 / 0),
            (w.contract, "submit", lambda _, number, cid, spent: tried.append(cid) or 1 / 0),
        ):
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(target, name, dying)
                restarted().answer(w.current)
        restarted().answer(w.current)
        assert w.current.submissions[w.peers[0].address] == tried[-1]
        sent.append(examine(w.federation, w.current, w.peers[0].address, w.keys.reader, 10).update.change)
        w.finish_round()
    assert len(trained) == 6 and not torch.allclose(sum(sent), sum(trained[1::2]), atol=0.01)
    assert torch.allclose(Residual(tmp_path / "peer-1.residual").added_to(sum(sent)), sum(trained[1::2]), atol=1e-5)
