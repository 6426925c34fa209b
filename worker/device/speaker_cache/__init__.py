"""The speaker cache: what models derive from voices, in each worker and across the fleet."""
