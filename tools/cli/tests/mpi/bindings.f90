! The Fortran half of bindings.c.

subroutine start_in_fortran() bind(c)
  use mpi_f08
  call MPI_Init()
end subroutine

subroutine split_in_fortran(child) bind(c)
  use mpi_f08
  integer :: child
  type(MPI_Comm) :: made
  call MPI_Comm_split(MPI_COMM_WORLD, 0, 0, made)
  child = made%MPI_VAL
end subroutine

subroutine sum_by_header(total, comm) bind(c)
  include 'mpif.h'
  integer :: total, comm, status
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, status)
end subroutine

subroutine sum_by_module(total, comm) bind(c)
  use mpi
  integer :: total, comm, status
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, status)
end subroutine

subroutine sum_by_f08(total, comm) bind(c)
  use mpi_f08
  integer :: total, comm
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_Comm(comm))
end subroutine
