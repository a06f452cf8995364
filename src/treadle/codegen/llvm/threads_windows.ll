; What the pool needs of Windows: threads, one lock, and one condition variable.

@mutex = private global ptr null, align 128
@wakeup = private global ptr null, align 128

declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @CloseHandle(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)
declare i32 @SwitchToThread()

define private i1 @start_thread(ptr %routine, ptr %argument, i64 %stack_bytes) nounwind {
entry:                                      ; the flag reserves the stack, and does not commit it
  %thread = call ptr @CreateThread(ptr null, i64 %stack_bytes, ptr %routine, ptr %argument,
                                   i32 u0x10000, ptr null)
  %created = icmp ne ptr %thread, null
  br i1 %created, label %detach, label %done
detach:
  call i32 @CloseHandle(ptr %thread)
  br label %done
done:
  ret i1 %created
}

define private void @offer_core() nounwind {
  call i32 @SwitchToThread()
  ret void
}

define private void @reset_lock() nounwind {
  store ptr null, ptr @mutex
  store ptr null, ptr @wakeup
  ret void
}

define private void @lock() nounwind {
  call void @AcquireSRWLockExclusive(ptr @mutex)
  ret void
}

define private void @unlock() nounwind {
  call void @ReleaseSRWLockExclusive(ptr @mutex)
  ret void
}

define private void @await_wakeup() nounwind {
  call i32 @SleepConditionVariableSRW(ptr @wakeup, ptr @mutex, i32 -1, i32 0)    ; with no timeout
  ret void
}

define private void @wake_all() nounwind {
  call void @WakeAllConditionVariable(ptr @wakeup)
  ret void
}
