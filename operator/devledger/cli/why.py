"""`devledger why`: tells whether the hardware, the workload or the cluster made a pod fail."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from devledger.cli.connection import Connection, add_connection_flags
from devledger.cli.output import (
    Format,
    TextFormat,
    TextOutputFlag,
    exit_with_failure,
    make_printable,
    print_document,
    say,
    warn_about_gaps,
)
from devledger.cli.past import HistoriesFlag, build_completeness_fields, list_history_files, parse_time_flag

if TYPE_CHECKING:
    from devledger.history.why.case import Diagnosis, NextStep


def add_source_flags(step: "NextStep", connection: Connection, histories: list[str]) -> "NextStep":
    """Points a suggested command at the cluster or the files that were asked. An admin has another kubeconfig."""
    flags = []
    if connection.context:
        flags += ["--context", connection.context]
    if connection.kubeconfig and not step.needs_admin:
        flags += ["--kubeconfig", connection.kubeconfig]
    if not step.changes_cluster:
        for value in histories:
            flags += ["--histories", value]
    return step.replace(command=f"{step.command} {shlex.join(flags)}") if flags else step


def _print_diagnosis(diagnosis: "Diagnosis") -> None:
    lines = [f"{diagnosis.name} in {diagnosis.namespace}: {diagnosis.verdict}", diagnosis.summary, ""]
    lines += [f"- {sentence}" for sentence in diagnosis.evidence]
    for step in diagnosis.next_steps:
        lines += ["", f"{step.purpose}:", f"  {step.command}"]
    for line in lines:
        print(make_printable(line))


@add_connection_flags("The namespace of the pod or its owner.", "Look in all namespaces.")
def why(
    connection: Connection,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A pod's name or UID, or an owner such as Job/train or deploy/web.")
    ],
    until: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="The latest run that started before an age such as 2d, a date or a time."),
    ] = None,
    histories: HistoriesFlag = None,
    output: TextOutputFlag = TextFormat.TEXT,
) -> None:
    """Tell whether a device, the workload or the cluster made a pod or a Job fail."""
    import asyncio

    from devledger.history.filters import Filter
    from devledger.history.why.subject import parse_subject_name
    from devledger.queries.saved import read_saved_histories
    from devledger.queries.why import Why

    namespace = connection.scope.only_namespace or None
    question = Why(parse_subject_name(name), namespace, parse_time_flag("--until", until), connection.all_namespaces)
    if histories:
        saved_past = read_saved_histories(list_history_files(histories), Filter())
        answer = asyncio.run(question.answer_from_source(saved_past))
    else:
        answer = connection.ask(question)
    say(f"From {answer.source}.")
    if not answer.found:
        warn_about_gaps(answer.gaps)
        exit_with_failure(answer.why_empty or "")

    (diagnosis,) = answer.rows
    next_steps = [add_source_flags(step, connection, histories or []) for step in diagnosis.next_steps]
    diagnosis = diagnosis.replace(next_steps=next_steps)
    if output is TextFormat.TEXT:
        _print_diagnosis(diagnosis)
    else:
        print_document(Format(output), diagnosis.to_json() | build_completeness_fields(answer.gaps))
    warn_about_gaps(answer.gaps)
