"""Each case is plugin code whose comments say what is reported on their line, and nothing else."""

import re
from textwrap import dedent

import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import symbol_exists, symbol_missing
from backend_plugin.core.patch import Patch, Replacement
from tests.support.drift_messages import PLUGIN_SIDE

VLLM = {
    "__init__.py": """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from vllm.config import Config
        LAZY = {"Engine": ".engine:Engine"}
        def __getattr__(name):
            raise AttributeError(name)
    """,
    "config/__init__.py": """
        from . import core
        from .core import Config, Cache
        from .tools import *
    """,
    "config/core.py": """
        from dataclasses import dataclass, field
        from typing import TYPE_CHECKING, ClassVar
        if TYPE_CHECKING:
            from vllm.specs import Spec
        @dataclass
        class Cache:
            size: int
            specs: "dict[str, Spec]" = field(default_factory=dict)
            derived: int = field(init=False)
            shared: ClassVar[int] = 0
        @dataclass(kw_only=True)
        class Config:
            cache: Cache | None = None
            caches: list[Cache] = field(default_factory=list)
            @property
            def first(self) -> Cache: ...
            def resize(self, size): ...
    """,
    "config/tools.py": """
        from .core import Config
        __all__ = ["plan", "current", "wrapped"]
        def plan(config, groups, *, strict=False): ...
        def current() -> Config: ...
        def unlisted(): ...
        @rewrites_arguments
        def wrapped(a): ...
    """,
    "specs.py": """
        class Spec:
            declared_only: int
        class AttentionSpec(Spec):
            heads = 1
    """,
    "layers.py": """
        from torch import nn
        from elsewhere import Opaque
        class Norm(nn.Module):
            def __init__(self, size):
                self.epsilon = 1
                self.register_buffer("table", None)
            def forward_native(self, x, residual=None): ...
            def forward_oot(self, *args, **kwargs): ...
        def create_weights(layer):
            layer.register_parameter("weight", None)
        class Foreign(Opaque): ...
        from typing import Protocol
        class AnyLayer(Protocol): ...
    """,
    "worker.py": """
        from abc import ABC, abstractmethod
        from vllm.config import Config
        class Base(ABC):
            def __init__(self, config: Config):
                self.cache = config.cache
            @abstractmethod
            def run(self, step): ...
            def load(self, path, *, dummy=False): ...
            def save(self, path, format=None): ...
        def drive(worker):
            worker.save(path="p")
            worker.rpc("by_name")
    """,
}

PRELUDE = """
from backend_plugin.core.gates import symbol_exists
from backend_plugin.compat.patching import patch_is_active
from backend_plugin.compat.probes import call_with_accepted, find_symbol, has_parameter, has_symbol
from backend_plugin.compat.versions import VLLM, is_open, version_is
from vllm.config import Cache, Config, current, plan
from vllm.layers import Foreign, Norm
from vllm.worker import Base
"""

CASES = {
    "imports": """
        import vllm.config.core
        import vllm.gone  # vanished
        import vllm.old.tools  # moved
        from vllm import Config, Engine, specs
        from vllm import Gone  # vanished
        from vllm.config import core, unlisted  # moved
        from vllm.config.core import Spec  # moved
        vllm.config.core.Gone  # vanished
        def late():
            from vllm.gone import Cache  # moved
    """,
    "imports for type checkers": """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from vllm.config.core import Spec
            from vllm.config import Gone  # vanished notice
        def use(spec: "Spec"):
            spec.gone  # vanished
    """,
    "attributes": """
        def use(config: Config, unknown, either: Cache | Config):
            config.cache.size, unknown.anything, either.resize
            config.cache.gone  # vanished
            config.first.gone  # vanished
            current().gone  # vanished
            config.cache.unset = 1  # vanished
            [cache.gone for cache in config.caches]  # vanished
            for name, spec in config.cache.specs.items():
                spec.heads
                spec.gone  # vanished
            if isinstance(unknown, Cache):
                unknown.gone  # vanished
            config = unknown
            config.anything
    """,
    "attributes of self": """
        class Holder:
            def use(self):
                self.config.gone  # vanished
            def __init__(self, config: Config):
                self.config = config
        class Worker(Base):
            def run(self, step):
                self.own = self.cache.size
                self.own
                self.cache.gone  # vanished
                self.gone  # vanished
    """,
    "attributes of layers": """
        from vllm.layers import AnyLayer
        def use(norm: Norm, foreign: Foreign, layer: AnyLayer):
            layer.anything
            norm.epsilon, norm.table, norm.weight, norm.parameters(), foreign.anything
            norm.our_tag = norm.our_tag
            norm.gone  # vanished
    """,
    "getattr": """
        NAMES = {"size": 1, "gone": 2}
        def use(cache: Cache):
            getattr(cache, "gone", None)
            for name, _ in NAMES.items():
                getattr(cache, name)  # vanished
            if hasattr(cache, "gone"):
                cache.gone
            if not hasattr(cache, "size"):
                cache.gone
            if getattr(cache, "gone", None):
                cache.gone  # vanished notice
    """,
    "calls": """
        from vllm.config import wrapped
        def use(config: Config, args, kwargs):
            plan(1, groups=2, strict=True), plan(*args), plan(**kwargs), wrapped(1, 2)
            plan(1)  # call
            plan(1, 2, 3)  # call
            plan(1, 2, config=3)  # call
            plan(*args, gone=1)  # call
            config.resize()  # call
            Norm()  # call
            options = {"gone": 1}
            plan(1, 2, **options)  # call
            options = {}
            options["groups"] = 2
            plan(1, **options)
    """,
    "dataclass constructors": """
        Cache(1), Cache(size=1, specs={}), Config(cache=None)
        Cache()  # call
        Cache(1, derived=2)  # call
        Cache(1, shared=2)  # call
        Config(None)  # call
    """,
    "find_symbol and call_with_accepted": """
        found = find_symbol("vllm.gone:plan", "vllm.config:plan")
        found(1)  # call
        call_with_accepted(found, config=1, groups=2, gone=3)
        call_with_accepted(found, config=1, gone=3)  # call
        find_symbol("vllm.config:gone", "vllm.gone:gone")  # vanished
    """,
    "path literals": """
        PRESENT = "vllm.config:Config.resize"
        ABSENT = "vllm.config:Config.gone"  # vanished
        PROBED = "vllm.config:gone"
        METRIC = "vllm:requests_total"
        has_symbol(PROBED)
    """,
    "guards": """
        from backend_plugin.host.other import HAS_FIELD
        RECENT = VLLM.at_least("0.34.0") & symbol_exists("vllm.config:plan")
        if has_symbol("vllm.gone") or has_symbol("vllm.specs:Spec.declared_only"):
            from vllm.gone import a
        elif has_parameter("vllm.config:plan", "strict"):
            Cache.gone  # vanished
        else:
            Cache.gone
        Cache.gone if not HAS_FIELD else 0
        Cache.gone if version_is("0.31.0") else 0
        Cache.gone if version_is("0.35.0") else 0  # vanished
        Cache.gone if is_open(RECENT) else 0  # vanished
        0 if is_open(RECENT) else Cache.gone
        Cache.gone if patch_is_active("idle") else 0
        0 if patch_is_active("idle") else Cache.gone  # vanished
        HAS_FIELD or Cache.gone
        HAS_FIELD and Cache.gone  # vanished
    """,
    "guards at a distance": """
        def is_new() -> bool:
            return has_symbol("vllm.gone")
        def new_way():
            return _newer_way()
        def _newer_way():
            Cache.gone
        def use():
            if not is_new():
                return Cache.gone  # vanished
            return new_way(), Cache.gone
        class Holder:
            def __init__(self):
                self._new = is_new()
            def use(self):
                return Cache.gone if self._new else 0
    """,
    "guards without an answer": """
        def use(path, flag):
            if flag:
                Cache.gone  # vanished
            if has_symbol(path):
                return Cache.gone  # vanished notice
            return Cache.other  # vanished notice
        if patch_is_active("a device's own"):
            def helper(): ...  # unchecked notice
            class Worker(Base): ...  # unchecked notice
    """,
    "caught errors": """
        try:
            from vllm.gone import plan
        except ImportError:
            from vllm.config import plan
        plan()  # call
        try:
            from vllm.config import current
        except ImportError:
            from vllm.gone import current
    """,
    "abstract methods": """
        class Incomplete(Base): ...  # abstract-method
        class Middle(Base): ...
        class Mixin:
            def run(self, step): ...
        class Complete(Mixin, Middle): ...
    """,
    "overrides": """
        class Fits(Base):
            def __init__(self, *args, **kwargs):
                super().__init__()  # call
            def run(self, step, extra=None): ...
            def load(self, path, **options): ...
        class Short(Base):
            def run(self): ...  # override
            def load(self, path): ...  # override
            def save(self, format, path): ...  # override
        class Demanding(Base):
            def __init__(self): ...  # override
            def run(self, step, extra): ...  # override
            def save(self, path, format): ...  # override
        class Renamed(Base):
            def __init__(self, made_by_us): ...
            def run(self, batch): ...  # override notice
            def save(self, file, format=None): ...  # override
        Renamed(1)
        class Fused(Norm):
            def forward_oot(self, x): ...  # override
    """,
    "hooks": """
        class Worker(Base):
            def by_name(self): ...
            def own_helper(self): ...
            def old_name(self, step):
                self.own_helper()
            run = old_name
            def forgotten(self): ...  # uncalled-hook notice
            if has_symbol("vllm.gone"):
                def load(self): ...
    """,
}


def patch(name, gate, **more):
    return Patch(name=name, reason="", upstream="", gate=gate, **more)


@pytest.mark.parametrize("case", CASES)
def test_reports_exactly_the_marked_lines(compare_texts, case):
    code = PRELUDE + dedent(CASES[case])
    other = PRELUDE + 'HAS_FIELD = has_symbol("vllm.config:Cache.size")'
    idle = patch("idle", symbol_exists("vllm.gone"))
    report = compare_texts({"host/case.py": code, "host/other.py": other}, VLLM, [idle])
    expected = [
        (number, marked[1], not marked[2])
        for number, line in enumerate(code.splitlines(), 1)
        if (marked := re.search(r"# (\S+)( notice)?$", line))
    ]
    assert [(found.line, found.kind, found.breaks) for found in report.findings] == expected


def test_a_move_names_the_new_home_and_our_line(compare_texts):
    (finding,) = compare_texts({"host/a.py": "\nfrom vllm.worker import Spec"}, VLLM).findings
    assert str(finding) == (
        "backend_plugin/host/a.py:2: vllm.worker:Spec moved to vllm.specs:Spec [moved]"
    )


@pytest.mark.parametrize("folder", ["devices/toy", "some/new/place"])
def test_a_module_is_read_wherever_it_is(compare_texts, folder):
    code = "from backend_plugin.host.types import Config\ndef use(x: Config): x.gone"
    plugin = {"host/types.py": "from vllm.config import Config", f"{folder}/use.py": code}
    (finding,) = compare_texts(plugin, VLLM).findings
    assert (finding.file, finding.kind) == (f"backend_plugin/{folder}/use.py", "vanished")


def test_the_sampling_lists_are_found_wherever_they_are(compare_texts):
    sampling = """
        @dataclass
        class SamplingParams:
            seed: int
            novelty: int
    """
    plugin = {"messages.py": "", "moved/here.py": PLUGIN_SIDE}
    (finding,) = compare_texts(plugin, {"sampling.py": sampling}).findings
    assert (finding.file, finding.kind) == ("backend_plugin/moved/here.py", "sampling-field")


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("HANDLED_", "defines HANDLED_FIELDS and REFUSED_FIELDS, and finds 0"),
        (": SchedulerOutput", "reads a SchedulerOutput"),
        ("step.new[0].name, ", "reads a NewRequestData"),
        ("step.cached.names, ", "reads a CachedRequestData"),
        (": GrammarOutput", "reads a GrammarOutput"),
        (": SamplingParams", "reads a SamplingParams"),
    ],
)
def test_a_check_that_loses_its_subject_is_an_error(compare_texts, removed, message):
    with pytest.raises(PluginError, match=message):
        compare_texts({"messages.py": PLUGIN_SIDE.replace(removed, "")}, {})


@pytest.mark.parametrize("applies", [True, False])
def test_a_patch_is_checked_only_where_its_gate_is_open(compare_texts, applies):
    targets = {
        "vllm.config:plan": ("config", "groups", "strict"),
        "vllm.config:Config.resize": ("self",),
        "vllm.worker:current": (),
    }
    declared = patch(
        "fix",
        (symbol_exists if applies else symbol_missing)("vllm.config:plan"),
        obsolete_when=symbol_missing("vllm.config:guess"),
        replacements=tuple(Replacement(*target, wrap=None) for target in targets.items()),
    )
    lines = [f"Replacement({target!r})" for target in targets]
    source = "\n".join([*lines, "dict(obsolete_when=0)", "import vllm.gone"])
    source = f"from backend_plugin.core.patch import Replacement\n{source}"
    report = compare_texts({"patches/fix.py": source}, VLLM, [declared])
    expected = [
        (3, "patch-signature", True),
        (4, "moved", True),
        (5, "patch-obsolete", False),
        (6, "vanished", True),
    ]
    assert report.patches == {"fix": applies}
    assert [(f.line, f.kind, f.breaks) for f in report.findings] == (expected if applies else [])
