"""What the API server sends to the webhooks on pods and workloads, in CEL. Nothing else depends on them."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from controller.serving.review import Rule
from controller.translation import keys
from controller.translation.claims.near_misses import (
    CLASS_RESOURCE_PATTERN,
    LOOKALIKE_PATTERN,
    NAMESPACE_KEY_PATTERN,
    NAMESPACE_KEYS,
)
from controller.translation.requests.gpu_names import MARK_PATTERN, is_gpu_name
from controller.translation.workloads import KINDS, Kind
from dra_driver.cel import cel_literal
from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION


def rules_for(kinds: Sequence[Kind]) -> tuple[Rule, ...]:
    return tuple(
        Rule(group, [kind.plural for kind in kinds if kind.group == group], ("CREATE", "UPDATE"), ("*",))
        for group in dict.fromkeys(kind.group for kind in kinds)
    )


POD_RULES = (Rule("", ["pods"], ("CREATE", "UPDATE")),)
WORKLOAD_RULES = rules_for(KINDS)
SLIP_RULES = (Rule("", ["pods"]), *WORKLOAD_RULES)

# The chart's policy gpufrac-untranslated has the same test.
_FRACTION = f"key in {cel_literal(keys.POD_KEYS)} || key.matches({cel_literal(keys.CONTAINER_KEY_PATTERN)})"
_RECORD = f"key == {cel_literal(keys.RECORD)}"
_OURS = f"{_RECORD} || {_FRACTION}"
_LOOKALIKE = f"key.matches({cel_literal(LOOKALIKE_PATTERN)}) && key != {cel_literal(IDLE_TIMEOUT_ANNOTATION)}"
# In an object's text: such a key with a value other than 0, or such a name before Spark's or Kueue's amount.
_GPU_KEY_PATTERN = rf'(?i:{MARK_PATTERN})[\w.-]*[\\"]*(:[\\" ]*([^0\\" ]|0[.])|, "?(quantity|nominalQuota))'
# Resources are looked for only here: the API server takes too long to compile that test for every kind.
_USUAL_TEMPLATES = ("object.?spec.?template", "object.?spec.?jobTemplate.?spec.?template")


def pod_conditions(resources: Sequence[str] = (), pattern: str = "") -> dict[str, str]:
    """The one update that matters is a second `kubectl apply`, which puts back what translation took off."""
    limited = _limited(["object"], resources, pattern)
    # A pod may have kept a name that was opted in to later. Its labels and finalizers must not wait for us.
    put_back = limited and f"(object.spec != oldObject.spec && {limited})"
    asks = _either(_has_key("object", "annotations", _FRACTION), put_back)
    reapplied = f"({asks}) && {_has_key('oldObject', 'annotations', _RECORD)}"
    created = _either(_has_key("object", "annotations", _OURS), limited)
    return {"has-fraction-annotations": f"request.operation == 'CREATE' ? {created} : {reapplied}"}


def workload_conditions(resources: Sequence[str] = (), pattern: str = "") -> dict[str, str]:
    def annotated(path: Sequence[str]) -> str:
        return _any("object", path, lambda template: _has_key(template, "annotations", _OURS))

    def changed(path: Sequence[str]) -> str:
        return f"{_templates('object', path)} != {_templates('oldObject', path)}"

    # The test of resources just brings a refusal forward, since the pods of any kind are translated.
    return {
        "has-fraction-annotations": _either(
            _by_kind(annotated), _limited(_USUAL_TEMPLATES, resources, pattern)
        ),
        "is-new-or-changes-a-pod-template": f"request.operation == 'CREATE' || {_by_kind(changed)}",
    }


def slip_conditions() -> dict[str, str]:
    def suspect(holder: str) -> str:
        return " || ".join(_has_key(holder, field, _LOOKALIKE) for field in ("annotations", "labels"))

    def inside(path: Sequence[str]) -> str:
        holders = [path[: at + 1] for at, step in enumerate(path) if step.lower().endswith("template")]
        return " || ".join(_any("object", holder, suspect) for holder in holders)

    # An AppWrapper's components would double the expression, for the sake of a warning.
    lookalike = _either(suspect("object"), _by_kind(inside, but="AppWrapper"))
    names_class = _has_limit(
        ["object", *_USUAL_TEMPLATES], f"key.matches({cel_literal(CLASS_RESOURCE_PATTERN)})"
    )
    return {"has-a-lookalike-key": _either(lookalike, names_class)}


def mention_conditions(pattern: str) -> dict[str, str]:
    """An object with a fraction or a claim, in whose text `pattern` is found."""
    return _text_conditions(f"resourceClaims|{_GPU_KEY_PATTERN}", pattern)


def moving_in_conditions(pattern: str, resources: Sequence[str]) -> dict[str, str]:
    """An object that has a key with a GPU in it, one of `resources`, or `pattern`."""
    others = (f'{re.escape(name)}"?:' for name in resources if not is_gpu_name(name))
    return _text_conditions("|".join([_GPU_KEY_PATTERN, *others, pattern]))


def namespace_conditions() -> dict[str, str]:
    suspect = f"key.matches({cel_literal(NAMESPACE_KEY_PATTERN)})"
    unknown = f"{suspect} && !(key in {cel_literal(NAMESPACE_KEYS)})"
    found = _either(_has_key("object", "annotations", unknown), _has_key("object", "labels", suspect))
    return {"has-a-lookalike-key": found}


def _text_conditions(*patterns: str) -> dict[str, str]:
    """Text serves every kind and shape at once. Only for a webhook that fails open: a huge spec is an error.

    Nobody reads a warning that is given to a controller, so most pods are passed over with no text made.
    """
    names = ", ".join(
        f"dyn(object.?metadata.?{field}.orValue({{}}).map(key, key + ':1'))"
        for field in ("annotations", "labels")
    )
    text = f"'%s %s %s'.format([dyn(object.?spec.orValue({{}})), {names}])"
    found = " && ".join(f"text.matches({cel_literal(pattern)})" for pattern in patterns)
    has_no_owner = "!object.?metadata.?ownerReferences.hasValue()"
    is_news = "(request.operation == 'CREATE' || object.?spec != oldObject.?spec)"
    return {"mentions-a-gpu": f"{has_no_owner} && {is_news} && [{text}].exists(text, {found})"}


def _by_kind(test: Callable[[Sequence[str]], str], but: str = "") -> str:
    """Whether `test` holds for any path to a pod template in the request's kind."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for kind in KINDS:
        for path in kind.paths if kind.kind != but else ():
            kinds[path].append(kind.kind)
    return " || ".join(
        f"(request.kind.kind in {cel_literal(names)} && ({test(path.split('.'))}))"
        for path, names in kinds.items()
    )


def _either(*tests: str) -> str:
    return " || ".join(filter(None, tests))


def _limited(templates: Sequence[str], resources: Sequence[str], pattern: str) -> str:
    """That a template has a limit other than 0 on one of `resources`, or on a name like `pattern`."""
    listed = f"key in {cel_literal(resources)}" if resources else ""
    test = f"({_either(listed, f'key.matches({cel_literal(pattern)})')})" if pattern else listed
    return _has_limit(templates, test) if test else ""


def _has_limit(templates: Sequence[str], key_test: str) -> str:
    def asked(amounts: str) -> str:
        return f"{key_test} && {amounts}[key] != '0' && {amounts}[key] != 0"

    def limited(containers: str) -> str:
        return _each("container.?resources.?limits", "map", "key", asked)

    lists = [f"{each}.?spec.?{field}" for each in templates for field in ("containers", "initContainers")]
    return f"[{', '.join(lists)}].exists(listed, {_each('listed', 'list', 'container', limited)})"


def _has_key(holder: str, field: str, test: str) -> str:
    return _each(f"{holder}.?metadata.?{field}", "map", "key", lambda found: test)


def _each(optional: str, kind: str, name: str, test: Callable[[str], str]) -> str:
    """A custom resource may hold anything anywhere, and an error in a condition would refuse it."""
    found = f"{name}s"
    return (
        f"[{optional}.orValue(null)].exists({found}, type({found}) == {kind} && "
        f"{found}.exists({name}, {test(found)}))"
    )


def _any(value: str, path: Sequence[str], test: Callable[[str], str]) -> str:
    if not path:
        return test(value)
    step, rest = path[0], path[1:]
    name = f"item{len(rest)}"
    if step == "[]":
        return _each(value, "list", name, lambda found: _any(name, rest, test))
    if step == "{}":
        return _each(value, "map", name, lambda found: _any(f"{found}[{name}]", rest, test))
    return _any(f"{value}.?{step}", rest, test)


def _templates(value: str, path: Sequence[str]) -> str:
    """The templates without what lies beside them in a list. A map is taken whole: it has no order."""
    if not path or path[0] == "{}":
        return value
    step, rest = path[0], path[1:]
    name = f"item{len(rest)}"
    if step == "[]":
        return f"{value}.orValue([]).map({name}, {_templates(name, rest)})"
    return _templates(f"{value}.?{step}", rest)
