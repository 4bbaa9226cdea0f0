"""Reading and writing heads in the layouts that trainers and serving engines use."""

LAYOUTS = ("auto", "specforge", "speculators")
