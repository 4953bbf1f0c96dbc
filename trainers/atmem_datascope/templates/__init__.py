"""The training templates. None is a DataScope family, and half of them need no memory."""

from atmem_datascope.templates import bulk_operations, direct, lookups, transfers

TEMPLATES = {
    recipe.name: recipe
    for recipe in (*direct.RECIPES, *lookups.RECIPES, *bulk_operations.RECIPES, *transfers.RECIPES)
}
