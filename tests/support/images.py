"""The beginnings of images of 300 by 7 pixels, in base64. The last three are WebP."""

from base64 import b64encode

from support.generated import png

HEADS = {
    "png": b64encode(png(300, 7)).decode(),
    "gif": "R0lGODdhLAEHAIAAAAAAAA==",
    "jpeg": "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAgGBgcGBQgHBwcJCQgKDBQNDAsLDBkSEw8UHRofHh0a"
    "HBwgJC4nICIsIxwcKDcpLDAxNDQ0Hyc5PTgyPC4zNDL/wAALCAAHASwBAREA/8Q=",
    "lossy": "UklGRjoAAABXRUJQVlA4IC4AAACwAwCdASosAQcAPm0=",
    "lossless": "UklGRiAAAABXRUJQVlA4TBQAAAAvK4EBAAcQEQ==",
    "alpha": "UklGRmQAAABXRUJQVlA4WAoAAAAQAAAAKwEABgAAQUxQSA8AAAABBxAREQASwv/1YkT/UwQAVlA4"
    "IC4AAACwAwCdASosAQcAPm0=",
}
