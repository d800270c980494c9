"""The one pool of threads that all compiled functions share.

Threads claim tasks from a counter, and the caller claims them too, so it never waits for a
thread to wake. A caller that finds the pool busy does all of its tasks itself. The threads are
machine code, and sleep on CPython's portable locks, which do not need the GIL.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading

from hlo_dialect.interpreters.native.llvm.machine_code import (
    MachineCode,
    object_code,
    python_function,
)
from hlo_dialect.interpreters.native.llvm.target import host_target, thread_count

# The pool is an array of 64-bit fields. Those that threads fight over have a cache line each.
# The first says whether a caller owns the pool.
_UNCLAIMED, _UNFINISHED, _KERNEL, _BUFFERS, _TASKS, _FIRST_WORKER = 8, 16, 24, 25, 26, 32
# A worker's fields are: whether it sleeps, and its lock.
_WORKER_FIELDS = 8
# How often an idle thread yields before it sleeps; kernels mostly follow each other closely.
_PATIENCE = 400

_RUNTIME = """
define internal void @work() nounwind {{
entry:
  %unclaimed = getelementptr i64, ptr {pool}, i64 {unclaimed}
  br label %look
look:
  %left = load atomic i64, ptr %unclaimed seq_cst, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %done
claim:
  %fewer = sub i64 %left, 1
  %attempt = cmpxchg ptr %unclaimed, i64 %left, i64 %fewer seq_cst seq_cst
  %won = extractvalue {{i64, i1}} %attempt, 1
  br i1 %won, label %run, label %look
run:
  ; The job cannot change while a task of it is unfinished, so it is read only now.
  %kernel = load ptr, ptr getelementptr (i64, ptr {pool}, i64 {kernel})
  %buffers = load ptr, ptr getelementptr (i64, ptr {pool}, i64 {buffers})
  %tasks = load i64, ptr getelementptr (i64, ptr {pool}, i64 {tasks})
  %task = sub i64 %tasks, %left
  call void %kernel(ptr %buffers, i64 %task)
  atomicrmw sub ptr getelementptr (i64, ptr {pool}, i64 {unfinished}), i64 1 seq_cst
  br label %look
done:
  ret void
}}

define void @worker(ptr %sleeps) nounwind {{
entry:
  %lock.field = getelementptr i64, ptr %sleeps, i64 1
  %lock = load ptr, ptr %lock.field
  br label %wait
wait:
  %idle = phi i64 [0, %entry], [0, %busy], [%longer, %rest], [0, %sleep]
  %left = load atomic i64, ptr getelementptr (i64, ptr {pool}, i64 {unclaimed}) seq_cst, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %busy, label %rest
busy:
  call void @work()
  br label %wait
rest:
  call i32 {yield_}()
  %longer = add i64 %idle, 1
  %patient = icmp slt i64 %longer, {patience}
  br i1 %patient, label %wait, label %sleep
sleep:
  store atomic i64 1, ptr %sleeps seq_cst, align 8
  call void @work()
  call i32 {acquire}(ptr %lock, i32 1)
  br label %wait
}}

define void @parallel_for(ptr %kernel, ptr %buffers, i64 %tasks) nounwind {{
entry:
  %attempt = cmpxchg ptr {pool}, i64 0, i64 1 seq_cst seq_cst
  %won = extractvalue {{i64, i1}} %attempt, 1
  br i1 %won, label %post, label %alone
alone:
  %task = phi i64 [0, %entry], [%following, %alone]
  call void %kernel(ptr %buffers, i64 %task)
  %following = add i64 %task, 1
  %more = icmp slt i64 %following, %tasks
  br i1 %more, label %alone, label %done
post:
  store ptr %kernel, ptr getelementptr (i64, ptr {pool}, i64 {kernel})
  store ptr %buffers, ptr getelementptr (i64, ptr {pool}, i64 {buffers})
  store i64 %tasks, ptr getelementptr (i64, ptr {pool}, i64 {tasks})
  store atomic i64 %tasks, ptr getelementptr (i64, ptr {pool}, i64 {unfinished}) seq_cst, align 8
  store atomic i64 %tasks, ptr getelementptr (i64, ptr {pool}, i64 {unclaimed}) seq_cst, align 8
  %useful = call i64 @llvm.smin(i64 %tasks, i64 {threads})
  br label %next
next:
  %thread = phi i64 [0, %post], [%number, %check], [%number, %wake]
  %number = add i64 %thread, 1
  %exists = icmp slt i64 %number, %useful
  br i1 %exists, label %check, label %join
check:
  %workers = getelementptr i64, ptr {pool}, i64 {first_worker}
  %sleeps = getelementptr [{worker_fields} x i64], ptr %workers, i64 %thread
  %slept = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %asleep = icmp ne i64 %slept, 0
  br i1 %asleep, label %wake, label %next
wake:
  %lock.field = getelementptr i64, ptr %sleeps, i64 1
  %lock = load ptr, ptr %lock.field
  call void {release}(ptr %lock)
  br label %next
join:
  call void @work()
  br label %wait
wait:
  %left = load atomic i64, ptr getelementptr (i64, ptr {pool}, i64 {unfinished}) seq_cst, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %leave, label %rest
rest:
  call i32 {yield_}()
  br label %wait
leave:
  store atomic i64 0, ptr {pool} seq_cst, align 8
  br label %done
done:
  ret void
}}
"""


_creation = threading.Lock()
_pool: int | None = None


def parallel_for() -> int:
    """The address of `void parallel_for(kernel, buffers, tasks)`."""
    global _pool
    if _pool is None:
        with _creation:
            _pool = _pool or _start_pool(thread_count())
    return _pool


def _forget_pool() -> None:
    """A forked process has none of the threads, so it starts its own."""
    global _pool, _creation
    _pool, _creation = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


def _pointer_to(function: object) -> str:
    return f"inttoptr (i64 {ctypes.cast(function, ctypes.c_void_p).value} to ptr)"  # type: ignore[arg-type]


def _start_pool(threads: int) -> int:
    pointer = ctypes.c_void_p
    fields = (ctypes.c_uint64 * (_FIRST_WORKER + threads * _WORKER_FIELDS))()
    acquire = python_function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)
    if sys.platform == "win32":
        yield_ = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_ = ctypes.CDLL(None).sched_yield
    text = _RUNTIME.format(
        pool=_pointer_to(fields),
        acquire=_pointer_to(acquire),
        release=_pointer_to(python_function("PyThread_release_lock", None, pointer)),
        yield_=_pointer_to(yield_),
        **{
            "unclaimed": _UNCLAIMED,
            "unfinished": _UNFINISHED,
            "kernel": _KERNEL,
            "buffers": _BUFFERS,
        },
        **{"tasks": _TASKS, "first_worker": _FIRST_WORKER, "worker_fields": _WORKER_FIELDS},
        **{"patience": _PATIENCE, "threads": threads},
    )
    code = MachineCode([object_code(text, host_target(), is_hot=False)], host_target())
    # The threads never end, so what they use must outlive the interpreter's shutdown.
    python_function("Py_IncRef", None, ctypes.py_object)((fields, code))
    start_thread = python_function("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)
    for worker in range(
        _FIRST_WORKER, _FIRST_WORKER + (threads - 1) * _WORKER_FIELDS, _WORKER_FIELDS
    ):
        fields[worker + 1] = python_function("PyThread_allocate_lock", pointer)()
        acquire(fields[worker + 1], 0)
        start_thread(code.address("worker"), ctypes.addressof(fields) + 8 * worker)
    return code.address("parallel_for")
