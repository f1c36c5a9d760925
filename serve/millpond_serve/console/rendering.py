"""Renders the templates as responses, and escapes whatever goes into them."""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from millpond_platform.common.documents import timestamp
from millpond_platform.common.errors import MillpondError
from millpond_platform.common.units import (
    dollars,
    duration,
    exact_size,
    file_size,
    phase_name,
    price,
)
from millpond_platform.results.standings import FIGURE_NAMES
from millpond_platform.spec.graders import GRADER_KINDS
from millpond_platform.spec.methods import METHODS, training_title
from millpond_serve.console import job_fields
from millpond_serve.console.outcome import badge
from millpond_serve.console.plots import plots_of
from millpond_serve.web.errors import error_response
from millpond_serve.web.routing import HOME


class Refusal(NamedTuple):
    status: int
    message: str
    field: str | None

    @classmethod
    def of(cls, raised: BaseException) -> Self:
        """Returns what the API would answer. An unexpected error is logged, and not shown."""
        answer = error_response(HOME, raised)
        body = json.loads(bytes(answer.body))
        return cls(answer.status_code, body["message"], body["details"].get("field"))

    @classmethod
    def of_form(cls, error: MillpondError, typed: Mapping[str, str]) -> Self:
        """Returns a refusal that uses the form's labels, and points at the field to change."""
        field = job_fields.field_to_change(error, typed)
        return cls.of(error.with_names(job_fields.form_name))._replace(field=field)


def render(request: Request, page: str, refusal: Refusal | None = None, **shown: Any) -> Response:
    scope = request.scope
    shared = {
        "member": scope.get("caller"),  # in Jinja, `caller` is taken
        "session": scope.get("console_session"),
        "path": scope["path"],
        "address": None,  # where a GET finds a page that answered a POST
    }
    html = _TEMPLATES.get_template(page).render(shared | shown, refusal=refusal)
    # A row may hold half of a surrogate pair.
    return HTMLResponse(html.encode(errors="replace"), refusal.status if refusal else 200)


def redirect(path: str) -> Response:
    """Redirects with a GET, so that a reload does not send a form again."""
    return RedirectResponse(path, 303)


def _shortened(text: str, limit: int) -> str:
    if (excess := len(text) - limit) <= limit // 4:
        return text
    return f"{text[: limit // 2]} [… {excess:,} characters …] {text[-limit // 2 :]}"


def _whole_cents(cap: float | None) -> str:
    """Rounds a cap up to whole cents, as the text of a form's field."""
    return "" if cap is None else f"{max(math.ceil(round(cap * 100, 4)), 1) / 100:.2f}"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"methods": METHODS, "grader_kinds": GRADER_KINDS}
_TEMPLATES.filters |= {
    "applies_to": job_fields.applies_to_plan,
    "badge": badge,
    "changed_settings": job_fields.changed_settings,
    "defaults_by_method": job_fields.defaults_by_method,
    "dollars": dollars,
    "duration": duration,
    "exact_size": exact_size,
    "file_size": file_size,
    "grouped": "{:,}".format,
    "loss": "{:.4f}".format,
    "method_title": lambda run: training_title(run.method, is_full=run.is_full),
    "metric_name": FIGURE_NAMES.get,
    "percent": "{:.0%}".format,
    "phase_name": phase_name,
    "plots": plots_of,
    "price": price,
    "reward": "{:.3f}".format,
    "setting_label": job_fields.setting_label,
    "setting_value": job_fields.setting_value,
    "shortened": _shortened,
    "timestamp": timestamp,
    "utc": lambda seconds: datetime.fromtimestamp(seconds, UTC),
    "whole_cents": _whole_cents,
    "with_form_names": job_fields.with_form_names,
}
