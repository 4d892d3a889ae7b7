"""Steps through time: tableaus, step control, the one step loop, dense output and the record."""
