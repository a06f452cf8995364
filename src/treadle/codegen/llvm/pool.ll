; The thread pool. It runs one parallel loop at a time; a caller that finds it busy, as a nested
; loop or a second Python thread does, runs its loop alone.
;
; Each thread owns an equal share of the iterations, so that it meets the same data from one kernel
; to the next. It claims that share in shrinking chunks, and then steals from its neighbours' until it
; finds two in a row empty. The caller alone visits every share, so a loop never waits for a thread
; that is asleep or has lost its core, except in the middle of a chunk. A loop thus costs the pool
; a few steps for each thread.
;
; The gate orders everything. Its bits are the loop's number (32 and up), whether workers may still
; join the loop (31), and how many have joined and not yet left (0 to 30).
;
; The functions that artifacts import or that the loader calls carry a version in their names.
; What differs between systems is in threads_posix.ll and threads_windows.ll.

%share = type { i64, i64, [112 x i8] }      ; the next iteration and the end, on lines of their own

@gate = private global i64 0, align 128
@busy = private global i32 0, align 128
@wanted = private global i64 1, align 8     ; threads to use, the caller among them
@started = private global i64 1, align 8    ; threads that exist, the caller among them
@sleepers = private global i64 0, align 128

; The current loop. These are written while the gate is closed and no worker is inside.
@task = private global ptr null, align 128
@closure = private global ptr null, align 8
@team = private global i64 0, align 8
@status = private global i32 0, align 8
@shares = private global [256 x %share] zeroinitializer, align 128

declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @llvm.smin.i64(i64, i64)

; Start afresh, with no workers: at load, and in the child of a fork, which inherits none.
define void @treadle_pool_reset_v1() nounwind {
  store i64 0, ptr @gate
  store i32 0, ptr @busy
  store i64 1, ptr @started
  store i64 0, ptr @sleepers
  call void @reset_lock()
  ret void
}

define void @treadle_pool_resize_v1(i64 %threads) nounwind {
  %most = call i64 @llvm.smin.i64(i64 %threads, i64 256)
  store atomic i64 %most, ptr @wanted monotonic, align 8
  ret void
}

; Run task(closure, begin, end) over [0, count), and return the statuses or-ed together.
define i32 @treadle_parallel_for_v1(ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %wanted = load atomic i64, ptr @wanted monotonic, align 8
  %useful = call i64 @llvm.smin.i64(i64 %wanted, i64 %count)
  %shared = icmp sgt i64 %useful, 1
  br i1 %shared, label %acquire, label %alone
acquire:
  %taken = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %prepare, label %alone
alone:
  %own = call i32 %task(ptr %closure, i64 0, i64 %count)
  ret i32 %own
prepare:
  call void @start_workers(i64 %useful)
  store ptr %task, ptr @task
  store ptr %closure, ptr @closure
  store i64 %useful, ptr @team
  store i32 0, ptr @status
  br label %deal
deal:
  %thread = phi i64 [0, %prepare], [%next_thread, %deal]
  %begin = phi i64 [0, %prepare], [%end, %deal]
  %next_thread = add i64 %thread, 1
  %scaled = mul i64 %next_thread, %count
  %end = udiv i64 %scaled, %useful
  %next_slot = getelementptr %share, ptr @shares, i64 %thread, i32 0
  %end_slot = getelementptr %share, ptr @shares, i64 %thread, i32 1
  store i64 %begin, ptr %next_slot
  store i64 %end, ptr %end_slot
  %dealt = icmp eq i64 %next_thread, %useful
  br i1 %dealt, label %open, label %deal
open:
  atomicrmw add ptr @gate, i64 u0x180000000 seq_cst
  %asleep = load atomic i64, ptr @sleepers seq_cst, align 8
  %all_awake = icmp eq i64 %asleep, 0
  br i1 %all_awake, label %work, label %wake
wake:
  call void @lock()
  call void @wake_all()
  call void @unlock()
  br label %work
work:
  call void @work(i64 0, i64 %useful)
  atomicrmw sub ptr @gate, i64 u0x80000000 seq_cst
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%more_spins, %linger]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %inside = and i64 %gate, u0x7FFFFFFF
  %finished = icmp eq i64 %inside, 0
  br i1 %finished, label %release, label %linger
linger:
  %more_spins = call i64 @spin(i64 %spins)
  br label %wait
release:
  %status = load i32, ptr @status
  store atomic i32 0, ptr @busy release, align 4
  ret i32 %status
}

; Wait a moment. Now and then offer the core, in case the thread that we wait for needs it.
define private i64 @spin(i64 %spins) alwaysinline nounwind {
entry:
  %more = add i64 %spins, 1
  %phase = and i64 %more, 1023
  %long = icmp eq i64 %phase, 0
  br i1 %long, label %offer, label %pause
offer:
  call void @offer_core()
  ret i64 %more
pause:
  call void @relax()
  ret i64 %more
}

; Ask early for a line that another core has written, so that the waits for several overlap.
define private void @fetch(ptr %line) alwaysinline nounwind {
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 3, i32 1)
  ret void
}

; A thread that cannot be created is not missed: the others take its share. Kernels keep scratch
; memory on the stack, so each thread gets 8 MiB of it, where macOS would give it 512 KiB.
define private void @start_workers(i64 %threads) nounwind {
entry:
  br label %check
check:
  %started = load i64, ptr @started
  %enough = icmp sge i64 %started, %threads
  br i1 %enough, label %done, label %create
create:
  %id = inttoptr i64 %started to ptr
  %created = call i1 @start_thread(ptr @worker, ptr %id, i64 u0x800000)
  br i1 %created, label %count, label %done
count:
  %one_more = add i64 %started, 1
  store i64 %one_more, ptr @started
  br label %check
done:
  ret void
}

define private ptr @worker(ptr %argument) nounwind {
entry:
  %id = ptrtoint ptr %argument to i64
  %own_share = getelementptr %share, ptr @shares, i64 %id
  br label %watch
watch:
  %seen = phi i64 [-1, %entry], [%joined_number, %leave], [%seen, %idle], [%number, %sleep]
  %spins = phi i64 [0, %entry], [%credit, %leave], [%more_spins, %idle], [0, %sleep]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %number = lshr i64 %gate, 32
  %fresh = icmp ne i64 %number, %seen
  %open_bit = and i64 %gate, u0x80000000
  %open = icmp ne i64 %open_bit, 0
  %joinable = and i1 %fresh, %open
  br i1 %joinable, label %join, label %idle
join:                                       ; an addition never has to be tried again
  call void @fetch(ptr @task)
  call void @fetch(ptr %own_share)
  %found = atomicrmw add ptr @gate, i64 1 acquire
  %joined_number = lshr i64 %found, 32
  %still_open = and i64 %found, u0x80000000
  %joined = icmp ne i64 %still_open, 0
  br i1 %joined, label %inside, label %leave
inside:
  %team = load i64, ptr @team
  %needed = icmp slt i64 %id, %team
  br i1 %needed, label %help, label %leave
help:
  call void @work(i64 %id, i64 2)
  br label %leave
leave:
  %credit = phi i64 [0, %help], [%spins, %inside], [%spins, %join]
  atomicrmw sub ptr @gate, i64 1 release
  br label %watch
idle:
  %more_spins = call i64 @spin(i64 %spins)
  %patient = icmp slt i64 %more_spins, 20000      ; about half a millisecond
  br i1 %patient, label %watch, label %sleep
sleep:
  call void @sleep_through(i64 %number)
  br label %watch
}

; Sleep until a loop after this one is opened.
define private void @sleep_through(i64 %number) nounwind {
entry:
  call void @lock()
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  br label %check
check:
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %latest = lshr i64 %gate, 32
  %same = icmp eq i64 %latest, %number
  br i1 %same, label %wait, label %done
wait:
  call void @await_wakeup()
  br label %check
done:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call void @unlock()
  ret void
}

; Empty this thread's share and then the next ones, until `patience` of those in a row had nothing
; left. A chunk is a quarter of what a share has left.
define private void @work(i64 %id, i64 %patience) nounwind {
entry:
  %task = load ptr, ptr @task
  %closure = load ptr, ptr @closure
  %team = load i64, ptr @team
  call void @fetch(ptr %closure)
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%one_more, %empty]
  %misses = phi i64 [-1, %entry], [%in_a_row, %empty]
  %turn = add i64 %id, %visited
  %owner = urem i64 %turn, %team
  %next_slot = getelementptr %share, ptr @shares, i64 %owner, i32 0
  %end_slot = getelementptr %share, ptr @shares, i64 %owner, i32 1
  %end = load i64, ptr %end_slot
  br label %look
look:
  %missed = phi i64 [%misses, %visit], [%missed, %claim], [-1, %run], [-1, %fail]
  %begin = load atomic i64, ptr %next_slot monotonic, align 8
  %left = sub i64 %end, %begin
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %empty
claim:
  %rounded = add i64 %left, 3
  %size = lshr i64 %rounded, 2
  %until = add i64 %begin, %size
  %attempt = cmpxchg ptr %next_slot, i64 %begin, i64 %until monotonic monotonic
  %claimed = extractvalue {i64, i1} %attempt, 1
  br i1 %claimed, label %run, label %look
run:
  %status = call i32 %task(ptr %closure, i64 %begin, i64 %until)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %look, label %fail
fail:
  atomicrmw or ptr @status, i32 %status monotonic
  br label %look
empty:
  %one_more = add i64 %visited, 1
  %in_a_row = add i64 %missed, 1
  %all = icmp eq i64 %one_more, %team
  %tired = icmp sge i64 %in_a_row, %patience
  %enough = or i1 %all, %tired
  br i1 %enough, label %done, label %visit
done:
  ret void
}
