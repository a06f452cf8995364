; What the pool needs of Linux or macOS: threads, one lock, and one condition variable.

@mutex = private global [128 x i8] zeroinitializer, align 128      ; larger than on any system
@wakeup = private global [128 x i8] zeroinitializer, align 128

declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

define private i1 @start_thread(ptr %routine, ptr %argument, i64 %stack_bytes) nounwind {
entry:
  %handle = alloca i64
  %attributes = alloca [128 x i8], align 16
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 %stack_bytes)
  %error = call i32 @pthread_create(ptr %handle, ptr %attributes, ptr %routine, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %detach, label %done
detach:
  %thread = load i64, ptr %handle
  call i32 @pthread_detach(i64 %thread)
  br label %done
done:
  ret i1 %created
}

define private void @offer_core() nounwind {
  call i32 @sched_yield()
  ret void
}

define private void @reset_lock() nounwind {
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  ret void
}

define private void @lock() nounwind {
  call i32 @pthread_mutex_lock(ptr @mutex)
  ret void
}

define private void @unlock() nounwind {
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret void
}

define private void @await_wakeup() nounwind {
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  ret void
}

define private void @wake_all() nounwind {
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  ret void
}
