"""`ripstop launch`, and how its ranks meet. Importing these modules does not import torch."""
