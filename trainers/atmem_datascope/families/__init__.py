"""DataScope's 32 task families.

The names, apps and sizes come from the paper. The goals are this project's own.
"""

from atmem_datascope.families import documents, messages, personal_records

FAMILIES = {
    recipe.name: recipe
    for recipe in sorted(
        (*documents.RECIPES, *messages.RECIPES, *personal_records.RECIPES),
        key=lambda recipe: recipe.name,
    )
}
