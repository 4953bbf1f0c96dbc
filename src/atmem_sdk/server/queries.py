"""The query parameters of the routes."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from atmem_sdk.protocol import Dialect
from atmem_sdk.server.schemas import NonNegativeInt, TokenBudget
from atmem_sdk.state import Stage
from atmem_sdk.state.limits import MAX_VERSION
from atmem_sdk.state.state import SourceStatus
from atmem_sdk.state.update import Name, Part

PageSize: TypeAlias = Annotated[int, Meta(description="The maximum number of rows.", ge=1, le=1000)]
SearchText: TypeAlias = Annotated[
    Name | None, Meta(description="Text to find in the ID or values, case-insensitively.")
]
PageCursor: TypeAlias = Annotated[Name | None, Meta(description="The `next` of the previous page.")]
_RUN_METADATA = Meta(
    description="An ID that a worker generates at startup and sends with every request."
)


class TaskQuery(Part, frozen=True, kw_only=True):
    task: Annotated[Name, Meta(description="The task's name.")]
    uid: Annotated[
        NonNegativeInt | None, Meta(description="If given, a task with another `uid` is not found.")
    ] = None
    run: Annotated[Name | None, _RUN_METADATA] = None


class WorkerQuery(TaskQuery, frozen=True, kw_only=True):
    run: Annotated[Name, _RUN_METADATA]


class VersionQuery(TaskQuery, frozen=True, kw_only=True):
    version: Annotated[
        NonNegativeInt | None, Meta(description="Read the task as of this version.")
    ] = None


class ItemQuery(VersionQuery, frozen=True, kw_only=True):
    id: Name


class PageQuery(VersionQuery, frozen=True, kw_only=True):
    offset: Annotated[NonNegativeInt, Meta(description="The number of rows to skip.")] = 0
    limit: PageSize = 100


class SearchQuery(PageQuery, frozen=True, kw_only=True):
    after: PageCursor = None
    find: SearchText = None


class ItemListQuery(SearchQuery, frozen=True, kw_only=True):
    stage: Stage | None = None
    late: Annotated[bool, Meta(description="Only items that may have been handled twice.")] = False


class SourceListQuery(SearchQuery, frozen=True, kw_only=True):
    status: SourceStatus | None = None


class ViewQuery(VersionQuery, frozen=True, kw_only=True):
    budget: TokenBudget = 1500
    dialect: Dialect = "delta"
    find: SearchText = None


class HistoryQuery(TaskQuery, frozen=True, kw_only=True):
    after: Annotated[NonNegativeInt, Meta(description="Only later versions.")] = 0
    before: Annotated[NonNegativeInt, Meta(description="Only earlier versions.")] = MAX_VERSION
    order: Literal["oldest", "newest"] = "oldest"
    limit: PageSize = 100
    item: Annotated[Name | None, Meta(description="Only the changes to this item.")] = None
    clip: Annotated[
        NonNegativeInt | None,
        Meta(description="Truncate an update's lists and maps to this length."),
    ] = None


class TaskListQuery(Part, frozen=True):
    containing: Annotated[Name | None, Meta(description="Text to find in the name.")] = None
    after: PageCursor = None
    limit: Annotated[int, Meta(description="The maximum number of rows.", ge=1, le=200)] = 50


class EmptyQuery(Part, frozen=True):
    pass
