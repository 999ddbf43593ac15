"""Makes the request that continues a broken stream on another worker."""

import asyncio

from msgspec.structs import replace

from router.apis.continuation import Resumption, can_continue, lengths_after, prompt_with
from router.apis.editor import AnswerEditor
from router.dispatch.fitness import targets_of
from router.dispatch.intake import Body, Intake
from router.dispatch.request import Request
from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.tenants.tenant import Tenant
from router.tokenizer.reader import PromptReader


def sent_so_far(editor: AnswerEditor, earlier: Resumption | None) -> Resumption | None:
    """What the client has had, over all attempts. None if no worker could go on from it."""
    if not (transcript := editor.transcript) or not transcript.open:
        return None
    try:
        before = earlier or Resumption([], transcript.identity, transcript.opening, b"")
        chunks, latest = before.chunks + transcript.chunks, transcript.latest or before.latest
        return Resumption(chunks, before.identity, before.opening, latest)
    except ValueError:
        return None


async def continuation(
    intake: Intake, fleet: Fleet, tenant: Tenant, first: Request, sent: Resumption
) -> Request | None:
    """`first` is the request as the client sent it. None if going on could not be right."""
    try:
        if first.codec.translatable:  # Only a chat can be continued.
            first = await intake.translated(first)
        body, chat = await intake.parse(first.call, first.body), first.codec.templated
        fields, text = body.fields, "".join(sent.chunks)
        if not can_continue(fields, chat):
            return None
        kept = text.rstrip() if chat else text
        changes = prompt_with(fields, chat, kept)
        longer, served = (
            Body(body.raw, fields | changes, body.heavy),
            intake.find_model(body, tenant),
        )
        request = await intake.read(first.call, tenant, longer, served, first.codec)
    except ApiError:
        return None
    reader = fleet.readers.get(request.served.model)
    sent = await asyncio.to_thread(_tokenized, sent, reader, fields, chat)
    unable = (w for w in request.served.workers if not (w.engine and w.engine.continues_chats))
    return replace(
        request,
        changes=request.changes | changes | lengths_after(fields, chat, sent.tokens),
        job=replace(request.job, unfit=request.job.unfit | targets_of(unable if chat else ())),
        resumption=sent._replace(overlap=text[len(kept) :]),
    )


def _tokenized(sent: Resumption, reader: PromptReader, fields: Fields, chat: bool) -> Resumption:
    output = reader.tokenizer.generated_token_ids(sent.chunks) if reader.tokenizer else None
    if output is None:
        return sent._replace(tokens=len(sent.chunks), counted=False)
    prompt = reader.token_ids(fields, chat)
    return sent._replace(tokens=len(output), prompt_ids=prompt and prompt + output)
