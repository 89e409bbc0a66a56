"""Distributions that exist only in a test's folder, which goes on the path."""

import os


def install(folder, name, entry_points, files=None):
    """`entry_points` maps a group to its names and values; `files` maps a path to its text."""
    info = f"{name.replace('-', '_')}-1.0.dist-info"
    groups = (
        f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in points.items())
        for group, points in entry_points.items()
    )
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/entry_points.txt": "".join(groups),
    }
    for path, text in (metadata | (files or {})).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def environment_with(folder, **variables):
    """For a subprocess that has the folder's distributions installed."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}
