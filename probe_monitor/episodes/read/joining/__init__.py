"""From what each input holds to one population, by id."""
