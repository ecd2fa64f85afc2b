"""Which pixels a mask marks. diffusers marks the change in white, and OpenAI's API in clear pixels."""

from PIL import Image, ImageChops

HALF = 128  # brightness and alpha are both cut here
_FROM_HALF = [0] * HALF + [255] * HALF
_BELOW_HALF = _FROM_HALF[::-1]
_REMEDY = "save it without transparency, with the part to change white and the rest black"


def openai_marks(colours: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """The clear pixels or, if there are none, the white ones."""
    if alpha is not None and _has_clear_pixels(alpha):
        return alpha.point(_BELOW_HALF)
    white = colours.convert("L").point(_FROM_HALF)
    if white.getbbox() is None:
        raise ValueError("it marks nothing; make the part to change transparent, or white on black")
    if alpha is not None and not _is_uniform(alpha) and (_is_uniform(white) or not _is_drawn(colours)):
        raise ValueError(f"it is ambiguous: part of it is translucent, but none is clear; {_REMEDY}")
    return white


def unambiguous_marks(colours: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """The same, but refused where its author may have meant the paint and not the clear pixels."""
    if alpha is not None and _has_clear_pixels(alpha) and _paint_may_be_meant(colours, alpha):
        raise ValueError(
            f"it is ambiguous: either its paint or its clear part may mark the change; {_REMEDY}"
        )
    return openai_marks(colours, alpha)


def _paint_may_be_meant(colours: Image.Image, alpha: Image.Image) -> bool:
    opaque, grey = alpha.point(_FROM_HALF), colours.convert("L")
    if opaque.getbbox() is None:  # faint strokes, or a drawing whose alpha is 0 throughout
        return not (_is_uniform(alpha) and _is_uniform(grey))
    is_own_alpha = not any(ImageChops.difference(grey, alpha).histogram()[2:])  # `mask.putalpha(mask)`
    if not is_own_alpha and not _is_drawn(colours, opaque):  # a photo with a part erased
        return False
    levels = grey.histogram(opaque)
    has_dark, has_white = any(levels[:HALF]), any(levels[HALF:])
    if has_dark and has_white:
        return True
    # A sheet with a hole covers the border, and strokes on a layer leave it clear.
    # White is a mark in its own right, so a white sheet must cover all of it.
    return _border_share(opaque) < (1 if has_white else 0.5)


def _is_drawn(colours: Image.Image, where: Image.Image | None = None) -> bool:
    """Whether a few levels of brightness fill it, as they do a drawing and not a photo."""
    grey = colours.convert("L")
    counts = sorted(grey.histogram(where), reverse=True)
    tint = ImageChops.difference(colours.convert("RGB"), grey.convert("RGB")).convert("L")
    is_grey = not any(tint.histogram(where)[8:])
    # A blurred mask has many greys, and a product's photo has much plain background.
    return sum(counts[:8]) >= (0.3 if is_grey else 0.9) * sum(counts)


def _border_share(marked: Image.Image) -> float:
    width, height = marked.size
    edges = [
        (0, 0, width, 1),
        (0, height - 1, width, height),
        (0, 0, 1, height),
        (width - 1, 0, width, height),
    ]
    return sum(marked.crop(edge).histogram()[255] for edge in edges) / (2 * (width + height))


def _has_clear_pixels(alpha: Image.Image) -> bool:
    return any(alpha.histogram()[:HALF])


def _is_uniform(band: Image.Image) -> bool:
    lowest, highest = band.getextrema()
    return lowest == highest
