"""Strings that ride along in a batch, such as file names, must not make every batch a new kind."""

from dataclasses import replace
from typing import Any, NoReturn

from potluck.compiler.trace.tree_spec import TreeSpec


class TextWasRead(BaseException):
    """No `except Exception` in the function under capture may swallow this."""


class _Unread:
    """Stands in for a string, or a list of them, and raises at any use."""


def _refuse(*_: Any) -> NoReturn:
    raise TextWasRead


for _name in "getattribute eq lt gt hash bool len iter getitem contains add radd mod str repr format".split():  # noqa: SIM905
    setattr(_Unread, f"__{_name}__", _refuse)
_UNREAD = TreeSpec(_Unread, None, (), lambda _: _Unread())


def without_text(form: TreeSpec) -> TreeSpec:
    """The form itself, if it holds no string."""
    children = tuple(map(without_text, form.children))
    if form.kind is str or (form.kind in (list, tuple) and {child.kind for child in form.children} == {str}):
        return _UNREAD
    same = all(new is old for new, old in zip(children, form.children, strict=True))
    return form if same else replace(form, children=children)
