"""Photos with captions, as HTML: a browser can write any script, and names can be copied."""

import base64
import html
import io
from collections.abc import Iterable

from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from orderless.influence.cues import Cues
from orderless.influence.explanation import Explanation
from orderless.views import wording
from orderless.views.canvas import COLOURS, Picture, cropped
from orderless.views.reasons import draw_photo

CROP, PHOTO = 96, 360  # pixels on the screen


def card(
    pixels: Tensor, caption: str, name: str = "", *, colour: str = "#ccc", side: int = CROP
) -> str:
    """`name` is a file's, and breaks only between its words."""
    to_pil_image(pixels.float().clamp(0, 1)).save(file := io.BytesIO(), "jpeg", quality=90)
    frame = f"width: {side}px; height: {side}px; object-fit: contain; border: 3px solid {colour}"
    words = "<wbr>".join(map(html.escape, wording.words_of(name)))
    lines = [
        _image(file.getvalue(), "jpeg", frame),
        html.escape(caption).replace("\n", "<br>"),
        f"<small>{words}</small>",
    ]
    look = f"flex: 0 0 {side + 12}px; min-width: min-content; line-height: 1.25; font-size: 12px"
    return f"<div style='{look}'>{'<br>'.join(line for line in lines if line)}</div>"


def row(cards: Iterable[str], title: str = "") -> str:
    heading = f"<p style='margin: 14px 0 4px'><b>{html.escape(title)}</b></p>" * bool(title)
    flex = "display: flex; flex-wrap: wrap; gap: 6px; margin-bottom: 6px"
    plain = "tex2jax_ignore mathjax_ignore"  # `$` stays `$`
    return f"<div class='{plain}'>{heading}<div style='{flex}'>{''.join(cards)}</div></div>"


def reason_row(e: Explanation, number: int) -> str:
    reason, colour = e.reasons[number], COLOURS[number]
    own = card(
        cropped(e.image, reason.box),
        f"{number + 1}: {wording.share(e, reason.amount)}",
        colour=colour,
    )
    alike = f"<div style='font-size: 22px; line-height: {CROP}px'>≈</div>" * bool(reason.matches)
    matches = [
        card(cropped(m.image, m.train_box), e.class_names[m.label], m.name, colour=colour)
        for m in reason.matches
    ]
    return row([own, alike, *matches])


def marked_photo(e: Explanation) -> tuple[bytes, list[int]]:
    """A PNG with the evidence and the reasons on it, and its width and height."""
    sides = [max(1, round(PHOTO * side / max(e.image.shape[1:]))) for side in e.image.shape[:0:-1]]
    picture = Picture((sides[0] / 100, sides[1] / 100), dpi=100)
    draw_photo(picture.add_axes((0, 0, 1, 1)), e)
    return picture._repr_png_(), sides


def explanation(e: Explanation, name: str, label: int) -> str:
    photo = f"<div>{_image(marked_photo(e)[0], 'png', '')}</div>"
    rows = "".join(reason_row(e, number) for number in range(len(e.reasons)))
    sentences = [*([] if e.reasons else [wording.no_reason(e)]), *wording.account(e)]
    account = f"<div style='flex: 0 0 100%'>{html.escape(' '.join(sentences))}</div>"
    return row([photo, f"<div>{rows}</div>", account], f"{name}. {wording.decision(e, label)}")


def cue_row(cues: Cues, number: int, remark: str = "") -> str:
    cue = cues[number]
    facts = f"{cue.share:.0%} of its evidence, in {cue.coverage:.0%} of its photos"
    title = f"Cue {number}, for {cues.class_names[cue.label]}: {facts}{remark}"
    return row([card(each.crop / 255, "", each.name) for each in cue.examples[:7]], title)


def _image(content: bytes, kind: str, style: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f"<img alt='photo' src='{source}' style='{style}'>"
