# The rules that `mocat models promote` checks for a version. These are the defaults.
# Its bundle must also be intact, regardless of this file or --force.

# The outcome, and its classes, must be prod's.
same_classes: true

# In each view, this fraction of the version's inputs must be in prod's training files.
min_inputs_present: 1.0

# Each view must have prod's scale or voxel grid, and outcomes must be in prod's units.
same_scale: true

# With fewer patients that neither version has seen, --on records 'not assessed'.
min_patients: 20

# The confidence level at which a degradation blocks.
certainty: 0.95

# A degradation no larger than this never blocks.
tolerance: 0.01

# A degradation larger than this blocks, at any confidence level.
max_rise: 0.1

# Block unless --on has compared the version with prod.
require_assessment: false
