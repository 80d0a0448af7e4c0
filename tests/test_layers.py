"""Each folder imports only from those below it, and no modules import one another in a ring."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "pgjax").rglob("*.py"))
}
LAYERS = """_import_order trees checks _xla numerics smc distributions data model translation
structure twisting likelihoods samplers adaptation run analysis components models""".split()
UNSTABLE = re.compile(r"jax\.(_src|core|extend|experimental|interpreters)|jaxlib|xla_|_barrier|XLA")


def imports_of(module):
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES or not name.startswith("pgjax") else node.module


GRAPH = {module: set(imports_of(module)) & FILES.keys() for module in FILES}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_each_layer_imports_only_from_below():
    inner = [module for module in GRAPH if module not in ("pgjax", "pgjax.__main__")]
    assert [(a, b) for a in inner for b in GRAPH[a] if layer(b) > layer(a)] == []


def test_there_is_no_ring():
    assert len([*graphlib.TopologicalSorter(GRAPH).static_order()]) == len(FILES)


def test_one_folder_knows_the_compiler_and_the_unstable_names_of_jax():
    outside = [module for module in FILES if not module.startswith("pgjax._xla")]
    texts = {module: FILES[module].read_text() + " ".join(imports_of(module)) for module in outside}
    assert [module for module, text in texts.items() if UNSTABLE.search(text)] == []


def test_only_the_policy_and_the_options_name_a_sampler():
    allowed = {f"pgjax.samplers.{name}" for name in ("protocol", "window")}
    above = [m for m in GRAPH if m.count(".") > 1 and layer(m) > LAYERS.index("samplers")]
    naming = {m for m in above for i in GRAPH[m] - allowed if i.startswith("pgjax.samplers")}
    assert naming == {"pgjax.adaptation.policy", "pgjax.adaptation.options"}
