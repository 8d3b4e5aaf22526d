"""Builds parts lists for the tests of their readers."""

import openpyxl


def make_workbook(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def write_parts_list(path, content):
    """`content` is a workbook, bytes or text."""
    if isinstance(content, openpyxl.Workbook):
        content.save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
