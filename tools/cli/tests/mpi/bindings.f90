! The Fortran half of bindings.c and seeded.c.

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

subroutine start_sum_by_header(values, count, comm, request) bind(c)
  include 'mpif.h'
  integer :: values(*), count, comm, request, status
  call MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INTEGER, MPI_SUM, comm, request, status)
end subroutine

subroutine start_sum_by_f08(values, count, comm, request) bind(c)
  use mpi_f08
  integer :: count, comm, request
  integer, asynchronous :: values(count)
  type(MPI_Request) :: started
  call MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INTEGER, MPI_SUM, MPI_Comm(comm), started)
  request = started%MPI_VAL
end subroutine

subroutine gather_by_module(given, count, got, counts, offsets, root, comm) bind(c)
  use mpi
  integer :: given(*), count, got(*), counts(*), offsets(*), root, comm, status
  call MPI_Gatherv(given, count, MPI_INTEGER, got, counts, offsets, MPI_INTEGER, root, comm, status)
end subroutine

subroutine wait_by_f08(request) bind(c)
  use mpi_f08
  integer :: request
  type(MPI_Request) :: started
  started%MPI_VAL = request
  call MPI_Wait(started, MPI_STATUS_IGNORE)
end subroutine
