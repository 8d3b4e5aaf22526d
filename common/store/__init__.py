"""The store interface. Only `open_store` selects a backend."""

from common.store.base import ConditionFailed, DeletionProtected, MissingTable, Page, Store
from common.store.location import open_store
from common.store.operations import Absent, Condition, ConditionCheck, Delete, Equal, Less, Operation, Put, Update
from common.store.scans import KeyPrefix, MapEntry, OneOf, Scan, ScanCondition, ValuePredicate
from common.store.tables import Between, Index, Key, Prefix, Query, Record, Table

__all__ = [
    "Absent",
    "Between",
    "Condition",
    "ConditionCheck",
    "ConditionFailed",
    "Delete",
    "DeletionProtected",
    "Equal",
    "Index",
    "Key",
    "KeyPrefix",
    "Less",
    "MapEntry",
    "MissingTable",
    "OneOf",
    "Operation",
    "Page",
    "Prefix",
    "Put",
    "Query",
    "Record",
    "Scan",
    "ScanCondition",
    "Store",
    "Table",
    "Update",
    "ValuePredicate",
    "open_store",
]
