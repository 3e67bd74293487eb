"A plugin that shows mypy what fastcore's `@patch` does: the function becomes a method of the class of its `self`"

from collections.abc import Callable

from mypy.nodes import CallExpr, Decorator, NameExpr, Statement
from mypy.plugin import ClassDefContext, Plugin


def _patches(statement: Statement, class_name: str) -> bool:
    if not isinstance(statement, Decorator):
        return False
    outermost = statement.decorators[0] if statement.decorators else None
    function = outermost.callee if isinstance(outermost, CallExpr) else outermost
    if getattr(function, "name", None) not in ("patch", "patch_to"):
        return False
    return getattr(statement.func.arguments[0].type_annotation, "name", None) == class_name


def _move_into_class(context: ClassDefContext) -> None:
    module = context.api.modules[context.api.cur_mod_id]
    for method in list(module.defs):
        if isinstance(method, Decorator) and _patches(method, context.cls.name):
            patch = method.decorators.pop(0)
            if isinstance(patch, CallExpr) and "as_prop" in patch.arg_names:
                method.decorators.insert(0, NameExpr("property"))
            module.defs.remove(method)
            context.cls.defs.body.append(method)


class PatchPlugin(Plugin):
    def get_customize_class_mro_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return _move_into_class if fullname.startswith("fastai_mpt.") else None  # it runs before the body is read


def plugin(version: str) -> type[Plugin]:
    return PatchPlugin
