"""What `InitContext` leaves on a model: its parameters, its records and the guard on forward."""
