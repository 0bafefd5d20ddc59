"""`RequestState` under random graphs, failures, aborts and orders of events, with no process."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from random import Random
from types import SimpleNamespace

from hypothesis import given, reject, settings
from hypothesis import strategies as st

from omnistage import Aborted, Chunk, ConfigError, FunctionOutput, ItemDone, Result, StageError
from omnistage.orchestrator.config.arguments import CheckedRequest
from omnistage.orchestrator.config.schema import load_config
from omnistage.orchestrator.request import actions
from omnistage.orchestrator.request.state import RequestState, Subscription
from omnistage.orchestrator.results import ItemBegan, StageBegan, StageEnded
from omnistage.transport.messages import Done, Signature, StageDone, StageStats
from tests.support.inline import STEPS, step

VALUE = [1, 2, 3, 4, 5]  # what every stage request returns, and emits item by item if it streams
INPUTS = {"value": VALUE, "yes": True, "no": False}


@st.composite
def configs(draw):
    """Up to five stages, joined by every kind of edge and condition."""
    stages = {}
    for index in range(draw(st.integers(1, 5))):
        earlier = st.sampled_from([f"{name}.value" for name in stages] or ["request.value"])
        source = draw(earlier)
        edges = [source, "request.value", {"from": source, "each": True}]
        edges.append({"from": source, "each": f"{STEPS}:held"})
        if stages:
            streamed = {"from": source, "stream": "chunk"}
            edges = [streamed, streamed | {"size": 2}, streamed | {"each": True}, *edges]
        inputs = {"value": draw(st.sampled_from(edges))}
        if draw(st.integers(0, 3)) == 3:
            inputs["gate"] = draw(earlier)
        options = {"optional": draw(st.booleans()), "max_batch_size": draw(st.integers(1, 2))}
        flag = draw(st.sampled_from([None, None, None, "request.yes", "request.no"]))
        if flag:
            options["when"] = draw(st.sampled_from([flag, {"from": flag, "call": f"{STEPS}:held"}]))
        stages[f"s{index}"] = step("held", inputs=inputs, **options)
    outputs = draw(st.lists(st.sampled_from(list(stages)), min_size=1, unique=True))
    try:
        return load_config({"stages": stages, "outputs": outputs})
    except ConfigError:  # its streams could wait for each other
        reject()


SUBSCRIPTIONS = [
    None,
    Subscription(None, [f"s{i}" for i in range(5)]),
    Subscription(None, ["s0"], observing=True),
]


@dataclass
class Running:
    """A stage request, as its stage sees it."""

    message: object
    emitted: int = 0
    credit: int = 0
    chunks: list = field(default_factory=list)
    taken: int = 0
    input_ended: bool = False


class World:
    """Plays the stages and the caller, and checks each action against what they know."""

    def __init__(self, config, subscription):
        self.config = config
        views = {
            name: SimpleNamespace(
                name=name,
                options=options,
                signature=Signature(frozenset(), takes_any=True),
                capacity=options.max_batch_size,
                check_accepts=lambda *_: None,
            )
            for name, options in config.stages.items()
        }
        params = {name: {} for name in config.stages}
        request = CheckedRequest(
            id="r",
            number=0,
            config=config,
            inputs=INPUTS,
            params=params,
            outputs=config.outputs,
            seed=0,
        )
        self.state = RequestState(request, views, subscription)
        self.running, self.hooks, self.maps = {}, {}, set()
        self.submitted, self.outcomes, self.events, self.unread = {}, [], [], []
        self.held = Counter()

    def run(self, random, fault_rate):
        self.window = random.choice([1, 2])  # a stage pauses while this many events lack credit
        self.state.start()
        self.perform()
        while not self.outcomes:
            moves = list(self.moves())
            assert moves, "the request hangs"
            faulty = fault_rate and random.random() < fault_rate
            random.choice(list(self.faults()) if faulty else moves)()
            self.perform()

    def perform(self):
        while self.state.actions:
            assert not self.outcomes, "an action came after Finish"
            match self.state.actions.pop(0):
                case actions.SendToStage(stage, item, message):
                    assert (stage, item) not in self.submitted
                    self.submitted[stage, item] = self.running[stage, item] = Running(message)
                    at_once = sum(name == stage for name, _ in self.running)
                    assert at_once <= 2 * self.config.stages[stage].max_batch_size
                case actions.CallHook(stage, _, value):
                    assert stage not in self.hooks
                    self.hooks[stage] = value
                case actions.Feed(stage, chunks, ended):
                    self.running[stage, None].chunks += chunks
                    self.running[stage, None].input_ended |= ended
                case actions.GrantCredit(stage, item, cost) if (stage, item) in self.running:
                    own = self.running[stage, item]
                    own.credit = max(own.credit, cost)
                case actions.Cancel(stage, item):
                    self.running.pop((stage, item), None)
                    self.hooks.pop(stage, None)
                case actions.BeginMap(stage):
                    self.maps.add(stage)
                case actions.EndMap(stage):
                    self.maps.discard(stage)
                case actions.AdjustBacklog(stage, size):
                    self.held[stage] += size
                    assert self.held[stage] >= 0
                case actions.NotifyCaller(event, ack):
                    self.events.append(event)
                    self.unread += [ack] if ack else []
                case actions.Finish(outcome):
                    self.outcomes.append(outcome)

    def moves(self):
        """Yield what a healthy stage, a hook or the caller could do next."""
        if self.unread:
            yield lambda: self.unread.pop(0)()
        for stage in self.hooks:
            yield partial(self.answer, stage)
        for key, own in self.running.items():
            if own.taken < len(own.chunks):
                yield partial(self.take, key)
            if own.message.stream and own.emitted < len(VALUE):
                if own.emitted - own.credit < self.window:
                    yield partial(self.emit, key)
            elif own.taken == len(own.chunks) and (own.input_ended or not own.message.inlet):
                yield partial(self.finish, key)

    def faults(self):
        for key in self.running:
            yield partial(self.fail, key)
            yield partial(self.finish, key)  # early, as a consumer that stops reading does
            yield partial(self.state.on_requeued, key[0])
        for stage in self.hooks:
            yield partial(self.fail, (stage, None))
        for stage in self.state.nodes:
            yield partial(self.state.fail_stage, stage, StageError("stalled"))
        yield partial(self.state.fail, Aborted("aborted"))

    def answer(self, stage):
        self.done((stage, None), self.hooks.pop(stage))

    def take(self, key):
        self.running[key].taken += 1
        self.state.on_taken(key[0], self.running[key].taken)

    def emit(self, key):
        own = self.running[key]
        own.emitted += 1
        self.state.on_event(*key, Chunk(VALUE[own.emitted - 1]), own.emitted)

    def finish(self, key):
        del self.running[key]
        self.done(key, VALUE)

    def done(self, key, value):
        done = Done(0, {"value": value}, StageStats(0, 0, 1, 0), {}, [])
        self.state.on_done(*key, FunctionOutput(value), done)

    def fail(self, key):
        self.running.pop(key, None)
        self.hooks.pop(key[0], None)
        self.state.on_error(*key, StageError("planted"))


def plays(config, seed, fault_rates=(0,)):
    """Yield the same request played out in many ways, as a graph costs more to draw than to run."""
    random = Random(seed)
    for subscription, fault_rate in product(SUBSCRIPTIONS, fault_rates):
        world = World(config, subscription)
        world.run(random, fault_rate)
        yield world


@settings(max_examples=200)
@given(configs(), st.integers())
def test_every_request_ends_exactly_once_with_nothing_left_running(config, seed):
    for world in plays(config, seed, fault_rates=(0, 0.03, 0.1, 0.4)):
        assert (world.running, world.hooks, world.maps, world.state.nodes) == ({}, {}, set(), {})
        for stage, item in world.submitted:  # these events were on their way when the request ended
            world.state.on_event(stage, item, Chunk(0), 1)
            world.state.on_taken(stage, 1)
            world.done((stage, item), VALUE)
            world.fail((stage, item))
        for ack in world.unread:
            ack()
        world.state.fail(Aborted("late"))
        world.perform()
        assert len(world.outcomes) == 1

        ended = Counter(event.stage for event in world.events if isinstance(event, StageEnded))
        assert set(ended.values()) <= {1}
        if ended and isinstance(world.outcomes[0], Result):
            assert ended.keys() == config.stages.keys()


def expected(config):
    """Return the stages that are skipped, and the values that each of the others is given."""
    skipped, emits, given = set(), {}, {}
    for name, options in config.stages.items():
        origins = {edge.sources[0].split(".")[0] for edge in options.edges.values()}
        when = options.conditions.get("when")
        if origins & skipped or (when and when.source == "request.no"):
            skipped.add(name)
            continue
        edge = options.edges["value"]
        values = emits.get(edge.sources[0].split(".")[0], VALUE)
        if edge.size:
            values = [values[start : start + 2] for start in range(0, len(values), 2)]
        given[name], emits[name] = values, [VALUE] * len(values) if edge.each else VALUE
    return skipped, given


@settings(max_examples=80)
@given(configs(), st.integers())
def test_without_faults_the_order_of_events_changes_nothing(config, seed):
    skipped, given = expected(config)
    for world in plays(config, seed):
        (result,) = world.outcomes
        assert set(result.skipped) == skipped and not result.warnings
        assert result.outputs.keys() == set(config.outputs) - skipped

        got = defaultdict(list)
        for (stage, item), own in world.submitted.items():
            value = own.chunks if own.message.inlet else own.message.inputs["value"]
            got[stage] += value if item is None else [value]
        for stage in result.stats:  # a producer whose consumers were all skipped is stopped early
            assert got[stage] == given[stage]
        assert not skipped & got.keys()


@settings(max_examples=50)
@given(configs(), st.integers())
def test_a_stages_events_come_in_order(config, seed):
    rank = {StageBegan: 0, Chunk: 1, ItemDone: 1, StageDone: 2, StageEnded: 3}
    for world, stage in product(plays(config, seed, fault_rates=(0, 0.05)), config.stages):
        events = [event for event in world.events if event.stage == stage]
        for at, event in enumerate(events):  # Items overlap, but each begins before it is done.
            if isinstance(event, ItemDone) and StageBegan("s0") in events:  # It is observed.
                assert event.item in [e.item for e in events[:at] if isinstance(e, ItemBegan)]
        events = [event for event in events if not isinstance(event, ItemBegan)]
        order = [(rank[type(event)], getattr(event, "item", None) or 0) for event in events]
        assert order == sorted(order)
        items = [event.item for event in events if isinstance(event, ItemDone)]
        assert items == list(range(len(items)))
