"""The law of bidirectional runs, for a causal model that does not refuse them."""

from functools import partial
from inspect import signature

from torch import Tensor

from plugformer.conformance.check import law
from plugformer.conformance.comparison import Violation
from plugformer.conformance.model_laws import equal_on_backends
from plugformer.conformance.sequence_laws import ROWS, causality, in_chunks, padded_and_packed, unmoved_by
from plugformer.conformance.subject import SHORT, Subject, per_token
from plugformer.registry.errors import BackendError, ConfigError
from plugformer.verify.runs import furthest_seen, layer_ignoring_runs, sample_runs


def _takes_runs(subject: Subject) -> bool:
    """A refusal breaks no law. Any other error is left for the law to report."""
    if not causality.applies(subject):
        return False
    parameters = signature(subject.model.forward).parameters.values()
    if not any(each.name == "bidirectional" or each.kind is each.VAR_KEYWORD for each in parameters):
        return False
    try:
        subject.run(subject.inputs(1, SHORT) | {"bidirectional": sample_runs(1, SHORT, subject.device)})
    except Exception as error:
        return not isinstance(error, ConfigError | BackendError)
    return True


@law(
    "bidirectional",
    "A bidirectional run sees itself forwards and nothing beyond, also with padding, documents and the cache.",
    "The part makes a causal mask of its own or reads sight.causal alone, where it should use context.attend, "
    "context.scores or sight.mask(); or it takes equal ids for one run. A part that cannot honour runs is refused "
    "with them if its constructor takes `causal`, and its `opts_in` lacks 'bidirectional'.",
    always_long=True,
    applies=_takes_runs,
)
def bidirectional(subject: Subject, length: int) -> None:
    ids = sample_runs(ROWS, length, subject.device)
    inputs, thirds = subject.inputs(ROWS, length) | {"bidirectional": ids}, [length // 3, 2 * length // 3]
    expected = subject.run(inputs)
    for cut in sorted({*thirds, length - 2}):
        if not (changed := furthest_seen(ids) >= cut).all():
            subject.note_inputs(inputs, f"then with the runs and tokens that reach column {cut} changed")
            unmoved_by(subject, inputs, expected, changed, "the outputs before them move")
    subject.note_inputs(inputs)
    if wiring := layer_ignoring_runs(subject.model, inputs, partial(subject.repeatable, subject.model)):
        raise Violation(f"{type(wiring.attention).__name__} in {wiring.path} gives the same with the runs as without")
    ragged = padded_and_packed(subject, subject.inputs(ROWS, length)) | {"bidirectional": ids}
    if not subject.pools:
        in_chunks(subject, ragged, [thirds[0], thirds[1] - thirds[0], length], parents=[2, 0, 0])
    if not subject.model.reads_source:
        _last_document_alone(subject, ragged)
    if (backend := subject.model.stacks[-1].wirings[0].backend_name) not in ("auto", "reference"):
        for each in (inputs, ragged):
            equal_on_backends(subject, each, [backend])


def _last_document_alone(subject: Subject, ragged: dict[str, Tensor]) -> None:
    """Its row has padding within a run, and a run's id on both sides of a document's start."""
    kept = ragged["mask"][-1]
    if "documents" in ragged:
        kept = kept & (ragged["documents"][-1] == ragged["documents"][-1, -1])
    if kept.any():
        subject.note_inputs(ragged, "together, and the last document's real tokens alone")
        alone = subject.run({name: tensor[-1:, kept] for name, tensor in ragged.items()})
        subject.expect_equal(per_token(subject.run(ragged))[-1:, kept], per_token(alone), "the last document differs")
