"""A new job, in two steps: the data and the settings, and then the check, the price and the cap."""

from typing import NamedTuple

from fastapi import APIRouter
from starlette.datastructures import FormData, UploadFile
from starlette.responses import Response

from millpond_platform.admission import models
from millpond_platform.common.errors import InputError, MillpondError
from millpond_platform.common.units import assumed_price
from millpond_platform.planning.work import PlannedJob
from millpond_platform.results.data_report import Report, ShownText
from millpond_platform.scheduler import retention
from millpond_platform.scheduler.service import read_inventory
from millpond_platform.spec.run_options import QUALIFY_GROUPS
from millpond_platform.store import owned
from millpond_platform.store.tables import JobRow
from millpond_platform.wire.native import Draft, Quote
from millpond_platform.wire.openpond.estimate import Estimate
from millpond_serve.api import drafts
from millpond_serve.console import job_fields, rerun
from millpond_serve.console.form_files import MAX_TEMPLATE_BYTES, keep_upload, kept_files
from millpond_serve.console.forms import Posted, texts
from millpond_serve.console.grader_form import keep_grader
from millpond_serve.console.job_form import JobForm
from millpond_serve.console.recipe_form import with_recipe_spread
from millpond_serve.console.rendering import Refusal, redirect, render
from millpond_serve.console.routes.job import redirect_to_job
from millpond_serve.web.routing import UPLOADS, Call, Calling

router = APIRouter(prefix=UPLOADS)

_ROWS_SHOWN = 3
_MAX_GRADER_BYTES = 1 << 20
_TOO_LONG = "This is too long for the form. Shorten it, or use `millpond submit`."
_ALREADY_SENT = (
    "This form has already made a job, with other choices; it is in the list of jobs. To make a "
    "second one, submit again."
)


class Prices(NamedTuple):
    quote: Quote
    estimates: dict[str, Estimate]  # for each offering on which the job fits, by its id
    planned: PlannedJob
    assumed: list[str]  # a sentence for each offering that the operator has not priced


@router.get("")
def show_settings(call: Calling, again: str | None = None) -> Response:
    """Shows the form, filled in from its address, or from the job to run `again`."""
    if not again:
        return _settings_page(call, JobForm(call.request.query_params), None)
    with call.service.database.reading() as session:
        job = owned.find(session, JobRow, call.team, again)
        form = rerun.form_of(session, job)
    return _settings_page(call, form, None, job)


@router.post("")
async def upload(call: Calling, form: Posted) -> Response:
    return await call.slowly(_upload, call, form)


@router.get("/review")
async def show_review(call: Calling) -> Response:
    form = JobForm(call.request.query_params)
    if "once" not in form.typed:  # the address holds it, so that a reload keeps it
        return _redirect_to_review(form)
    return await call.slowly(_review_page, call, form, None)


@router.post("/review")
async def submit(call: Calling, form: Posted) -> Response:
    return await call.slowly(_submit, call, JobForm(texts(form)), "qualify" in form)


@router.get("/back")
def return_to_review(call: Calling) -> Response:
    return redirect(f"{UPLOADS}/review?{JobForm(call.request.query_params).query}")


@router.post("/back")
def go_back(form: Posted) -> Response:
    typed = texts(form)
    if typed.get("maximumSpendUsd") == typed.get("suggestedCap"):  # it was for the old settings
        typed["maximumSpendUsd"] = ""
    return redirect(f"{UPLOADS}?{JobForm(typed).changed(once='').query}")


def _upload(call: Call, posted: FormData) -> Response:
    """Keeps all that it can of a form, even if a part of it is refused."""
    form, refusal = JobForm(texts(posted)), None
    for field in job_fields.UPLOAD_FIELDS:
        keep = keep_grader if field in job_fields.GRADER_UPLOADS else keep_upload
        if file := _chosen_file(posted, field):
            try:
                form = form.changed(**{field: keep(call, field, file).id})
            except InputError as error:
                refusal = refusal or Refusal.of_form(error, form.typed)._replace(field=field)
    try:
        recipe = _chosen_file(posted, job_fields.RECIPE_FILE)
        form = JobForm(with_recipe_spread(call, form.typed, recipe))
        form = form.with_job_ids(call)
    except InputError as error:
        refusal = refusal or Refusal.of_form(error, form.typed)
    if not refusal and not form.fits_in_url:
        refusal = Refusal(422, _TOO_LONG, max(form.typed, key=lambda name: len(form.typed[name])))
    if refusal:
        return _settings_page(call, form, refusal)
    return redirect(f"{UPLOADS}?{form.query}") if "fill" in posted else _redirect_to_review(form)


def _chosen_file(posted: FormData, field: str) -> UploadFile | None:
    file = posted.get(f"{field}Upload")
    return file if isinstance(file, UploadFile) and file.filename else None


def _submit(call: Call, form: JobForm, qualifies: bool) -> Response:
    try:
        draft = form.draft_to_submit(call, qualifies=qualifies)
        return redirect_to_job(drafts.submit_draft(call.service, call.caller, draft).id)
    except MillpondError as error:
        refusal = Refusal.of_form(error, form.typed)
        if error.code == "idempotency_conflict":
            form, refusal = form.with_new_key(), refusal._replace(message=_ALREADY_SENT)
        return _review_page(call, form, refusal)


def _redirect_to_review(form: JobForm) -> Response:
    return redirect(f"{UPLOADS}/review?{form.with_new_key().query}")


def _settings_page(
    call: Call, form: JobForm, refusal: Refusal | None, again: JobRow | None = None
) -> Response:
    settings, address = call.service.settings, f"{UPLOADS}?{form.changed(once='').query}"
    return render(
        call.request,
        "new_job.html",
        refusal,
        form=form,
        address=address if refusal and form.fits_in_url else None,
        uploads=kept_files(call, form.typed),
        max_data_bytes=settings.max_upload_bytes,
        max_template_bytes=MAX_TEMPLATE_BYTES,
        models=models.suggested(settings),
        main_settings=job_fields.MAIN_SETTINGS,
        grader_settings=job_fields.GRADER_SETTINGS,
        max_grader_bytes=_MAX_GRADER_BYTES,
        folded_settings=job_fields.FOLDED_SETTINGS,
        again=again and again.id,
        has_expired=again and retention.deletion_time(again) and not again.delete_at,
    )


def _review_page(call: Call, form: JobForm, refusal: Refusal | None) -> Response:
    try:
        draft = form.draft_to_price(call)
        checked = drafts.check_draft(call.service, call.team, draft, _ROWS_SHOWN)
        prices = None if checked.report.error else _prices(call, draft)
    except MillpondError as error:
        return _settings_page(call, form, Refusal.of_form(error, form.typed))
    if not checked.report.rows and (refused := _unreadable(checked.report, form)):
        return _settings_page(call, form, refused)
    # Of two equal notes the first is kept, and the quote's have lost their slots.
    priced_notes = (*prices.planned.notes, *prices.quote.notes) if prices else ()
    return render(
        call.request,
        "review.html",
        refusal,
        form=form,
        uploads=kept_files(call, form.typed),
        model=draft.model,
        checked=checked,
        shown_rows=_by_row(checked.examples),
        prices=prices,
        qualify_groups=QUALIFY_GROUPS,
        notes=dict.fromkeys([*checked.notes, *priced_notes]),
        address=f"{UPLOADS}/review?{form.query}",
    )


def _by_row(examples: list[ShownText]) -> list[list[ShownText]]:
    """Keeps a prompt together with the replies to it. An example of SFT stands alone."""
    rows: list[list[ShownText]] = []
    for one in examples:
        is_side = one.label not in (None, "prompt")
        if not (is_side and rows and rows[-1][-1].place == one.place):
            rows.append([])
        rows[-1].append(one)
    return rows


def _prices(call: Call, draft: Draft) -> Prices:
    service, caller = call.service, call.caller
    quote, estimates = drafts.quote_draft(service, caller, draft), {}
    planned = drafts.validate_draft(service, call.team, draft)[0].planned
    for one in quote.offerings:
        if one.is_pick:
            estimates[one.availability_id] = quote.estimate
        elif one.fits and one.gpu_count >= planned.recipe.millpond.workers:
            on_it = draft.model_copy(update={"gpu": one.availability_id})
            estimates[one.availability_id] = drafts.quote_draft(service, caller, on_it).estimate
    with service.database.reading() as session:
        offerings = read_inventory(session).offerings
    assumed = [assumed_price(one.id, one.hourly_rate) for one in offerings if one.is_at_going_rate]
    return Prices(quote, estimates, planned, assumed)


def _unreadable(report: Report, form: JobForm) -> Refusal | None:
    """Returns a refusal that points at a setting, if one would make the first bad row readable."""
    for problem in report.problems[:1]:
        if field := job_fields.reading_field(problem.message, form.typed):
            message = f"No row can be trained. In {problem.place}: " + problem.message
            return Refusal(422, job_fields.with_form_names(message), field)
    return None
