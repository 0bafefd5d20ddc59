"""Applies a picture's EXIF orientation, which does not travel with its pixels."""

import struct

from PIL import ExifTags, Image, ImageOps


def upright(image: Image.Image) -> Image.Image:
    """Return the picture turned as a viewer shows it, or `image` itself if it needs no turn."""
    image.load()  # Pillow turns a TIFF while it loads it.
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore unreadable EXIF data too.
        return image
    if orientation not in range(2, 9):
        return image
    # `exif_transpose` fails on tags that it cannot rewrite, so it gets a copy with only this one.
    turned = image.copy()
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    turned.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(turned, in_place=True)
    return turned
